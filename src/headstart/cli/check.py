"""`headstart check`: verifies a model on this machine's hardware, and prints a report."""

import json

from typer import Exit

from headstart.cli import options
from headstart.cli.reports import Report, aligned

_SETTINGS = *options.HARDWARE, "revision", "dtype", "kv_dtype", "threads", "context", "kv_tokens"


@options.with_settings(only=_SETTINGS)
def check(
    model: options.Model, as_json: options.AsJson = False, *, settings: options.Values
) -> None:
    """Verify a model on this hardware against the cpu backend, and print a report to send us."""
    from headstart.measure.check import run_check
    from headstart.settings import Settings

    report = run_check(model, Settings.resolve(**settings))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    if not report["passed"]:
        raise Exit(1)


def _as_text(report: Report) -> str:
    rows = [
        (
            each["check"],
            str(each["tokens"]),
            "" if each["kl"] is None else f"{each['kl']:.6f}",
            f"{each['same_token']:.0%}",
            "passed" if each["passed"] else "FAILED",
        )
        for each in report["checks"]
    ]
    headings = "Check", "Tokens", f"KL (limit {report['max_kl']:g})", "Same token", ""
    speeds = [
        (f"First token of {tokens:,}", f"{seconds:.3f} s")
        for tokens, seconds in report.get("first_token_seconds", {}).items()
    ]
    if rate := report.get("decode_tokens_per_second"):
        speeds.append(("Decoding", f"{rate:.1f} tokens/s"))
    verdict = "Every check passed." if report["passed"] else "THE CHECK FAILED."
    parts = (
        aligned(_facts(report)),
        aligned([headings, *rows]) if rows else [],
        aligned(speeds),
        (report["error"] or "").splitlines(),
        [f"{verdict} Please send this report to Headstart's maintainers."],
    )
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _facts(report: Report) -> list[tuple[str, str]]:
    checked = f"the {report['backend']} backend in {report['dtype']}"
    if "processor" in report:  # or else it did not load
        ranks = f"{report['tensor_parallel']} ranks of " * (report["tensor_parallel"] > 1)
        unit = f" and {report['matrix_unit']}" if report["matrix_unit"] else ""
        checked += f", with {report['isa']} kernels{unit} on {ranks}{report['processor']}"
    accelerator = report["accelerator"]
    if accelerator and report["backend"] == "cpu":
        accelerator += ", which was NOT checked"
    return [
        ("model", f"{report['model']} ({report['family']})"),
        ("system", report["system"]),
        ("packages", ", ".join(map(" ".join, report["packages"].items()))),
        ("processor", report["host"]),
        ("accelerator", accelerator or "none"),
        ("checked", checked),
        ("against", report["reference"]),
    ]
