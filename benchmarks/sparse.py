"""What each sparse method costs in quality, and gains in speed over our own dense kernels."""

import statistics
import tempfile
from argparse import Namespace
from pathlib import Path

import common

from headstart.measure import evaluation, plots, tables, throughput
from headstart.measure.calibration import run_calibration
from headstart.measure.local import LocalEngine
from headstart.measure.quality import QualityScorer, haystacks
from headstart.measure.texts import Text
from headstart.settings import Settings

WINDOW, SCORED_TOKENS = 2048, 4096
PREFILL_LENGTHS = 3000, 8000


def short_name(arguments: Namespace) -> str:
    return arguments.model.rpartition("/")[2]


def eval_config(arguments: Namespace, pass_keys: int, batch: int | None) -> evaluation.EvalConfig:
    return evaluation.EvalConfig(
        Text(arguments.text), SCORED_TOKENS, WINDOW, 1, pass_keys, batch, None
    )


def methods(arguments: Namespace) -> None:
    settings = Settings(threads=arguments.threads)
    report = evaluation.evaluate(
        arguments.model, settings, eval_config(arguments, arguments.pass_keys, 32)
    )
    dense, picture = report["sweep"][0], f"plots/sparse-{short_name(arguments)}.svg"
    plots.plot_sweep(report, arguments.page.parent / picture)
    rows = [
        [
            row["attention"],
            "all" if row is dense else f"1/{1 / row['keep']:.0f}",
            f"{row['perplexity']:.2f} ({row['perplexity'] / dense['perplexity'] - 1:+.1%})",
            f"{row['kl']:.3f}",
            f"{row['pass_keys'] * arguments.pass_keys:.0f} of {arguments.pass_keys}",
            *(f"{row[key]:.2f}x" for key in ("decode_speedup", "prefill_speedup", "kv_share")),
        ]
        for row in report["sweep"]
    ]
    heading = ["", "Keeps", "Perplexity", "KL", "Pass keys", "Decoding", "Prefill", "KV memory"]
    note = f"\n![Quality against speed]({picture})"
    common.publish("sparse methods", arguments, heading, *rows, note=note)


def loki(arguments: Namespace) -> None:
    model, settings = arguments.model, Settings(threads=arguments.threads, attention="loki")
    workload = throughput.Workload(batch=32, prompt_tokens=1988, new_tokens=32)
    report = throughput.run_throughput(
        model, settings, Text(arguments.text), workload, 0, arguments.rounds
    )
    sides = report["dense"], report["sparse"]
    rows = [
        [title, *(f"{side[key] * unit:.1f}" for side in sides), f"{report['speedup'][gain]:.2f}x"]
        for title, key, unit, gain in tables.THROUGHPUT_ROWS
    ]
    rows += [
        [f"- {name}", "", f"{time * 1e3:.1f}", ""] for name, time in sides[1]["stages"].items()
    ]
    common.publish(f"loki {short_name(arguments)}", arguments, ["", "Dense", "Loki", ""], *rows)


def calibrations(arguments: Namespace) -> None:
    """Loki's perplexity, by the text that it was calibrated on."""
    model, dense = arguments.model, Settings(threads=arguments.threads)
    renderer = (engine := LocalEngine(model, dense)).input_processor.renderer
    tokens = Text(arguments.text).tokens(
        renderer, min_tokens=SCORED_TOKENS, max_tokens=SCORED_TOKENS
    )
    windows = [tokens[start : start + WINDOW] for start in range(0, SCORED_TOKENS, WINDOW)]
    with tempfile.TemporaryFile() as scratch, tempfile.TemporaryDirectory() as folder:
        scorer, path = QualityScorer(engine, windows, 1, scratch), Path(folder) / "calibration.npz"
        run_calibration(model, dense, Text(arguments.calibration_text), 8192, False, path)
        loki = {"threads": arguments.threads, "attention": "loki"}
        engines = (LocalEngine(model, Settings(**loki, calibration=each)) for each in (path, None))
        figures = [scorer.quality(each).perplexity for each in engines]
    common.publish(
        f"calibrations {short_name(arguments)}",
        arguments,
        [
            "Dense",
            f"Loki, calibrated on {arguments.calibration_text.name}",
            "Loki, calibrated by itself",
        ],
        [
            f"{scorer.perplexity:.2f}",
            *(f"{x:.2f} ({x / scorer.perplexity - 1:+.1%})" for x in figures),
        ],
    )


def prefill(arguments: Namespace) -> None:
    def load(**settings: object) -> LocalEngine:
        return LocalEngine(arguments.model, Settings(threads=arguments.threads, **settings))

    engines, rows = [load(), load(sparse_prefill=True)], []
    renderer = engines[0].input_processor.renderer
    for length in PREFILL_LENGTHS:
        tokens = Text(arguments.text).tokens(renderer, min_tokens=length, max_tokens=length)
        attempts = [
            [haystack.attempt(engine) for engine in engines]
            for haystack in haystacks(renderer, tokens, arguments.pass_keys)
        ]
        by_engine = list(zip(*attempts, strict=True))
        seconds = [statistics.median(each.first_token for each in own) for own in by_engine]
        found = [f"{sum(each.found for each in own)} of {len(own)}" for own in by_engine]
        with tempfile.TemporaryFile() as scratch:
            # Dense int8 is the baseline here, so it can be the scorer's reference too.
            scorer = QualityScorer(engines[0], [tokens], length // 2, scratch)
            quality = scorer.quality(engines[1])
        rows.append(
            [
                f"{length:,}",
                "{:.1f} / {:.1f}".format(*seconds),
                f"{seconds[0] / seconds[1]:.2f}x",
                f"{quality.perplexity / scorer.perplexity - 1:+.1%}",
                f"{quality.kl:.3f}",
                " / ".join(found),
            ]
        )
    heading = ["Tokens", "First token, dense / sparse, s", "Gain", "Perplexity", "KL", "Pass keys"]
    arguments.rounds = arguments.pass_keys
    common.publish(f"sparse prefill {short_name(arguments)}", arguments, heading, *rows)


def main() -> None:
    parts = {part.__name__: part for part in (methods, loki, calibrations, prefill)}
    parser = common.parser(__doc__)
    parser.add_argument("--part", choices=parts, required=True)
    parser.add_argument("--pass-keys", type=int, default=5)
    parser.add_argument("--calibration-text", type=Path, help="other than the text that is scored")
    parser.set_defaults(rounds=1)
    arguments = parser.parse_args()
    if not arguments.text or (arguments.part == "calibrations" and not arguments.calibration_text):
        parser.error("Perplexity needs --text, and calibrations --calibration-text too.")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
