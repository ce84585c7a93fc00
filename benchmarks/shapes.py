"""The xla backend's first token at every length: no cliff, no compiling, and little padding."""

import time

import common
import jax

from headstart.measure import plots, workloads
from headstart.measure.local import LocalEngine
from headstart.settings import Settings

EDGES = 16, 32, 64, 128, 256, 512, 1024, 2048
LENGTHS = sorted({1, 500, 700, 1500, 3000, *(edge + past for edge in EDGES for past in (0, 1))})


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=1)
    arguments, events = parser.parse_args(), []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    corpus, start = common.Corpus(arguments.model, arguments.text), time.perf_counter()
    engine = LocalEngine(arguments.model, Settings(backend="xla", context=3072, kv_tokens=4096))
    seconds_to_start, backend = time.perf_counter() - start, engine.backend
    programs = sum(name.endswith("backend_compile_duration") for name in events)
    events.clear()

    def first_token(length: int) -> float:
        backend.rows_computed = backend.rows_padded = 0
        seconds = workloads.first_token_seconds(engine, corpus.prompt(length))
        padding[length] = max(padding.get(length, 0), backend.rows_padded / backend.rows_computed)
        return seconds

    padding: dict[int, float] = {}
    first_token(500)
    runs = {str(length): lambda length=length: first_token(length) for length in LENGTHS}
    seconds = {
        int(length): each for length, each in common.in_turns(runs, arguments.rounds).items()
    }
    panels = [
        plots.Panel(
            "prompt tokens", "first token, s", {"xla": [p for p in seconds.items() if p[0] <= most]}
        )
        for most in (3000, 300)
    ]
    picture = "plots/xla.svg"
    plots.plot(
        f"{arguments.model}, fp32 on JAX's CPU device", panels, arguments.page.parent / picture
    )
    common.publish(
        "shapes",
        arguments,
        ["Tokens", *(f"{edge}, {edge + 1}" for edge in EDGES[2:])],
        [
            "First token, s",
            *(f"{seconds[edge]:.2f}, {seconds[edge + 1]:.2f}" for edge in EDGES[2:]),
        ],
        note=(
            f"\nThe start took {seconds_to_start:.0f} s for {programs} programs. "
            f"Compilations after it: "
            f"{sum('compile' in name for name in events)}. Most padding from 500 tokens up: "
            f"{max(share for length, share in padding.items() if length >= 500):.1%}.\n\n"
            f"![First token by length]({picture})"
        ),
    )


if __name__ == "__main__":
    main()
