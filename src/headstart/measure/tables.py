"""A bench report, for a terminal."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table

from headstart.measure.bench import Report, Row

_Column = tuple[str, Callable[[Row], str]]


def _column(title: str, key: str, form: str, unit: float = 1) -> _Column:
    return title, lambda row: format(row[key] / unit, form)


_SHARE = _column("share", "share_of_ceiling", ".0%")
_TITLES = {
    "first_token": "Cold first token",
    "decode": "Decoding",
    "concurrency": "Bursts (times in ms)",
}
_COLUMNS = {
    "first_token": (
        _column("prompt", "prompt_tokens", ",.0f"),
        _column("seconds", "seconds", ".3f"),
        _column("GOP/s", "operations_per_second", ".0f", 1e9),
        _column("ceiling", "ceiling", ".0f", 1e9),
        _SHARE,
    ),
    "decode": (
        _column("context", "context", ",.0f"),
        _column("tokens/s", "tokens_per_second", ".1f"),
        _column("GB/s", "bytes_per_second", ".1f", 1e9),
        _column("ceiling", "ceiling", ".1f", 1e9),
        _SHARE,
    ),
    "concurrency": (
        _column("clients", "clients", ".0f"),
        _column("tokens/s", "tokens_per_second", ".1f"),
        _column("ceiling", "ceiling", ".1f"),
        _SHARE,
        _column("first p50", "first_token_p50", ".0f", 1e-3),
        _column("p99", "first_token_p99", ".0f", 1e-3),
        _column("next p50", "between_tokens_p50", ".1f", 1e-3),
        _column("p99", "between_tokens_p99", ".1f", 1e-3),
    ),
}


def print_report(report: Report, *, profile: bool) -> None:
    console = Console(markup=False, highlight=False)
    console.print("{model}: {dtype} weights, {kv_dtype} K/V".format_map(report))
    console.print("{processor}: {threads} threads, {isa}".format_map(report))
    for key, columns in _COLUMNS.items():
        cells = [[cell(row) for _, cell in columns] for row in report[key]]
        console.print(_table(_TITLES[key], [heading for heading, _ in columns], cells))
    if profile:
        headings = [f"first of {row['prompt_tokens']}" for row in report["first_token"]]
        headings += [f"next at {row['context']}" for row in report["decode"]]
        profiles = [row["profile"] for row in report["first_token"] + report["decode"]]
        cells = [[op, *(f"{each[op] * 1e3:.2f}" for each in profiles)] for op in profiles[0]]
        console.print(_table("Milliseconds by kernel", ["kernel", *headings], cells))


def _table(title: str, headings: Sequence[str], cells: Sequence[Sequence[str]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in cells:
        table.add_row(*row)
    return table
