"""`headstart eval`: measures what quantization or sparse attention costs in quality."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from headstart.cli import options
from headstart.cli.reports import report_on


@options.with_settings(only=options.ONE_ENGINE)
def evaluate(
    model: options.Model,
    text: Annotated[Path, Option(help="The text to score.")],
    tokens: Annotated[int, Option(min=2, help="The most tokens of it to use.")] = 2048,
    window: Annotated[
        int | None, Option(min=2, help="Tokens in each scored window.", show_default="the context")
    ] = None,
    prompt_tokens: Annotated[
        int, Option(min=1, help="The first tokens of a window, which are not scored.")
    ] = 1,
    pass_keys: Annotated[int, Option(min=0, help="Also test retrieval of this many keys.")] = 0,
    sweep: Annotated[bool, Option("--sweep", help="Also score and time every method.")] = False,
    batch: Annotated[int, Option(min=1, help="The batch size that a sweep times.")] = 32,
    reference: Annotated[
        str | None, Option(help="The checkpoint to run in fp32.", show_default="MODEL")
    ] = None,
    as_json: options.AsJson = False,
    plot: options.Plot = None,
    *,
    settings: options.Values,
) -> None:
    """Measure perplexity, and how far these settings take a model from dense fp32."""
    from headstart.measure import evaluation, plots, tables
    from headstart.measure.texts import Text
    from headstart.settings import Settings

    if plot and not sweep:
        raise BadParameter("Only a sweep has a plot. Add --sweep.", param_hint="--plot")
    config = evaluation.EvalConfig(
        Text(text), tokens, window, prompt_tokens, pass_keys, batch if sweep else None, reference
    )
    measure = partial(evaluation.evaluate, model, Settings.resolve(**settings), config)
    report_on(measure, tables.print_evaluation, as_json, plots.plot_sweep, plot)
