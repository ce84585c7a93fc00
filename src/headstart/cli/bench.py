import json
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from headstart.cli import options


@options.with_settings(only=("dtype", "kv_dtype", "threads", "context", "kv_tokens"))
def bench(
    model: options.Model,
    prompt_tokens: Annotated[
        str | None, Option(help="Prompt lengths for the first token.", show_default="500,2000,3000")
    ] = None,
    decode_contexts: Annotated[
        str | None, Option(help="Prompt lengths to decode after.", show_default="64,3000")
    ] = None,
    clients: Annotated[
        str | None, Option(help="How many requests arrive at once.", show_default="1,8")
    ] = None,
    client_prompt_tokens: Annotated[int, Option(min=1, help="Each client's prompt length.")] = 256,
    new_tokens: Annotated[int, Option(min=2, help="Tokens to generate for a request.")] = 64,
    repeats: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    profile: Annotated[bool, Option("--profile", help="Split the time by kernel.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON rather than tables.")] = False,
    plot: Annotated[Path | None, Option(help="Also write a .png, .svg or .pdf plot.")] = None,
    *,
    settings: options.Values,
) -> None:
    """Measure a model's speed, and how near it comes to this machine's limits."""
    from headstart.measure import plots, tables
    from headstart.measure.bench import Schedule, run_bench
    from headstart.settings import Settings

    schedule = Schedule(
        _numbers(prompt_tokens, "--prompt-tokens"),
        _numbers(decode_contexts, "--decode-contexts"),
        _numbers(clients, "--clients"),
        client_prompt_tokens,
        new_tokens,
        repeats,
    )
    if plot:
        plots.check_can_plot(plot)
    report = run_bench(model, Settings.resolve(**settings), schedule)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        tables.print_report(report, profile=profile)
    if plot:
        plots.plot_report(report, plot)


def _numbers(text: str | None, flag: str) -> list[int] | None:
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and word[0] != "0" for word in words):
        raise BadParameter(f"{text!r} is not a list such as 500,2000.", param_hint=flag)
    return [int(word) for word in words]
