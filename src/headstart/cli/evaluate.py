"""`headstart eval`: measures what quantization, sparse attention or skimming costs in quality."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from headstart.cli import options
from headstart.cli.numbers import number_list
from headstart.cli.reports import Report, report_on

_ANSWERS = "Right answers, with skimming and without"


@options.with_settings(only=(*options.ONE_ENGINE, "skim_model"))
def evaluate(
    model: options.Model,
    text: Annotated[Path | None, Option(help="The text to score.")] = None,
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
    questions: Annotated[
        Path | None,
        Option(help="Ask these instead, from a JSON Lines file.", rich_help_panel=_ANSWERS),
    ] = None,
    budgets: Annotated[
        str, Option(help="The tokens to read of each document.", rich_help_panel=_ANSWERS)
    ] = "64,128,256,512",
    whole: Annotated[
        bool, Option(help="Also read each document whole.", rich_help_panel=_ANSWERS)
    ] = True,
    instruction: Annotated[
        str | None,
        Option(
            help="What follows each question.",
            show_default="asks for only the answer",
            rich_help_panel=_ANSWERS,
        ),
    ] = None,
    max_tokens: Annotated[
        int, Option(min=1, help="The most tokens in an answer.", rich_help_panel=_ANSWERS)
    ] = 32,
    as_json: options.AsJson = False,
    plot: options.Plot = None,
    *,
    settings: options.Values,
) -> None:
    """Measure perplexity against dense fp32, or right answers against the first token's time."""
    from headstart.llm import LLM
    from headstart.measure import answers, evaluation, plots, tables
    from headstart.measure.questions import INSTRUCTION, read_questions
    from headstart.measure.texts import Text
    from headstart.settings import Settings

    if questions:
        if text or sweep or pass_keys or reference or window:
            raise BadParameter(
                "It cannot be combined with --text, or with the flags for scoring a text.",
                param_hint="--questions",
            )
        asked = read_questions(questions)
        tried = sorted(set(number_list(budgets, "--budgets") or ())) + [0] * whole
        wording = INSTRUCTION if instruction is None else instruction

        def examine() -> Report:
            with LLM(model, **settings) as llm:
                examiner = answers.Examiner(llm, wording, max_tokens)
                return {"model": model} | answers.evaluate(examiner, asked, tried)

        return report_on(examine, tables.print_answers, as_json, plots.plot_answers, plot)

    if not text:
        raise BadParameter("Give a --text to score, or --questions to ask.")
    if plot and not sweep:
        raise BadParameter("Only a sweep has a plot. Add --sweep.", param_hint="--plot")
    config = evaluation.EvalConfig(
        Text(text), tokens, window, prompt_tokens, pass_keys, batch if sweep else None, reference
    )
    measure = partial(evaluation.evaluate, model, Settings.resolve(**settings), config)
    return report_on(measure, tables.print_evaluation, as_json, plots.plot_sweep, plot)
