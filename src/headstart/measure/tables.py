"""Prints reports as tables in a terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from headstart.measure.bench import Report, Row


class _Column(NamedTuple):
    heading: str
    key: str
    form: str
    unit: float = 1

    def cell(self, row: Row) -> str:
        return format(row[self.key] / self.unit, self.form)


_SHARE = _Column("share", "share_of_ceiling", ".0%")
_TITLES = {
    "first_token": "Cold first token",
    "decode": "Decoding",
    "concurrency": "Bursts (times in ms)",
}
_COLUMNS = {
    "first_token": (
        _Column("prompt", "prompt_tokens", ",.0f"),
        _Column("seconds", "seconds", ".3f"),
        _Column("GOP/s", "operations_per_second", ".0f", 1e9),
        _Column("ceiling", "ceiling", ".0f", 1e9),
        _SHARE,
    ),
    "decode": (
        _Column("context", "context", ",.0f"),
        _Column("tokens/s", "tokens_per_second", ".1f"),
        _Column("GB/s", "bytes_per_second", ".1f", 1e9),
        _Column("ceiling", "ceiling", ".1f", 1e9),
        _SHARE,
    ),
    "concurrency": (
        _Column("clients", "clients", ".0f"),
        _Column("tokens/s", "tokens_per_second", ".1f"),
        _Column("ceiling", "ceiling", ".1f"),
        _SHARE,
        _Column("first p50", "first_token_p50", ".0f", 1e-3),
        _Column("p99", "first_token_p99", ".0f", 1e-3),
        _Column("next p50", "between_tokens_p50", ".1f", 1e-3),
        _Column("p99", "between_tokens_p99", ".1f", 1e-3),
    ),
}


def _hardware(report: Report) -> str:
    line = "{processor}: {threads} threads, {isa}".format_map(report)
    return f"{line} with {unit}" if (unit := report["matrix_unit"]) else line


def print_report(report: Report, *, profile: bool) -> None:
    console = Console(markup=False, highlight=False)
    console.print("{model}: {dtype} weights, {kv_dtype} KV".format_map(report))
    console.print(_hardware(report))
    if unit := report["matrix_unit"]:
        console.print(f"The ceilings are measured without {unit}, so a share can exceed 100%.")
    for key, columns in _COLUMNS.items():
        cells = [[column.cell(row) for column in columns] for row in report[key]]
        console.print(_table(_TITLES[key], [column.heading for column in columns], cells))
    if profile:
        headings = [f"first of {row['prompt_tokens']}" for row in report["first_token"]]
        headings += [f"next at {row['context']}" for row in report["decode"]]
        profiles = [row["profile"] for row in report["first_token"] + report["decode"]]
        cells = [[op, *(f"{each[op] * 1e3:.2f}" for each in profiles)] for op in profiles[0]]
        console.print(_table("Milliseconds by kernel", ["kernel", *headings], cells))


THROUGHPUT_ROWS = (
    ("tokens/s, with prefill", "tokens_per_second", 1, "with_prefill"),
    ("tokens/s, decoding", "decode_tokens_per_second", 1, "decode"),
    ("attention in a step, ms", "attention_seconds", 1e3, "attention"),
)


def print_throughput(report: Report) -> None:
    console, sides = Console(markup=False, highlight=False), (report["dense"], report["sparse"])
    console.print("{model}: {dtype}, {attention} attention on {kernels} kernels".format_map(report))
    console.print(_hardware(report))
    cells = [
        [title, *(f"{side[key] * unit:.1f}" for side in sides), f"{report['speedup'][gain]:.2f}x"]
        for title, key, unit, gain in THROUGHPUT_ROWS
    ]
    cells += [[name, "", f"{time * 1e3:.1f}", ""] for name, time in sides[1]["stages"].items()]
    title = "{batch} prompts of {prompt_tokens} tokens, {new_tokens} new ones".format_map(report)
    console.print(_table(title, ["", "dense", report["attention"], "gain"], cells))


_EVALUATION = (
    _Column("keep", "keep", "g"),
    _Column("perplexity", "perplexity", ".3f"),
    _Column("KL", "kl", ".4f"),
    _Column("top-1", "top1", ".1%"),
    _Column("pass keys", "pass_keys", ".0%"),
    _Column("decode", "decode_speedup", ".2f"),
    _Column("prefill", "prefill_speedup", ".2f"),
    _Column("KV", "kv_share", ".2f"),
)


def print_evaluation(report: Report) -> None:
    console, rows = Console(markup=False, highlight=False), report.get("sweep", [report])
    console.print("{model}: {tokens} tokens in windows of {window}".format_map(report))
    console.print("Dense fp32 has a perplexity of {reference_perplexity:.3f}".format_map(report))
    columns = [column for column in _EVALUATION if column.key in rows[0]]
    cells = [[row["label"], *(column.cell(row) for column in columns)] for row in rows]
    title = "Speed and memory are against dense" if "sweep" in report else ""
    console.print(_table(title, ["attention", *(column.heading for column in columns)], cells))


def print_answers(report: Report) -> None:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    console = Console(markup=False, highlight=False)
    console.print("{model}: {questions} questions".format_map(report))
    cells = [
        [
            str(row["budget"] or "whole"),
            f"{row['right']} ({row['right'] / report['questions']:.0%})",
            seconds(row["median_seconds"]),
            seconds(row["mean_seconds"]),
            str(row["read_whole"]) if row["budget"] else "",
            str(row["refused"]),
        ]
        for row in report["budgets"]
    ]
    headings = "budget", "right", "median", "mean", "read whole", "too long"
    console.print(_table("Right answers, and seconds to the cold first token", headings, cells))


def print_ranks(report: Report) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    cells = [
        [str(r["layer"]), f"{r['rank']:.1f}", str(r["largest_rank"])] for r in report["layers"]
    ]
    title = "Rank at 90%, of {head_size}".format_map(report)
    console.print(_table(title, ["layer", "mean", "largest"], cells))
    console.print("\nWrote {path}, from {tokens} tokens' keys {keys}".format_map(report))


def _table(title: str, headings: Sequence[str], cells: Sequence[Sequence[str]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in cells:
        table.add_row(*row)
    return table
