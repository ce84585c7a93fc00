"""How time and memory grow: with prompts up to the full context, and with up to 80 clients."""

import statistics
from collections.abc import Callable
from functools import partial

import common
from common import Corpus
from servers import HttpSubject, headstart_command, running

from headstart.measure import workloads
from headstart.measure.local import LocalEngine
from headstart.settings import Settings

CLIENTS, CLIENT_PROMPT_TOKENS, NEW_TOKENS = (1, 8, 32, 80), 256, 64


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    model, corpus = arguments.model, Corpus(arguments.model, arguments.text)
    engine = LocalEngine(model, Settings())
    # Cached pages would fill the pool by design, and hide what a request needs.
    command = headstart_command(model, arguments.threads, "--no-speculation", "--no-prefix-cache")

    def in_turns(runs: dict[int, Callable[[HttpSubject], object]]) -> dict[int, list[tuple]]:
        """Each run's results and peak megabytes, every time on a new server."""
        results = {size: [] for size in runs}
        for _ in range(arguments.rounds):
            for size, run in runs.items():
                with running(command) as server:
                    figures = run(HttpSubject(server.url, model, corpus))
                    results[size].append((*figures, server.peak_bytes() / 1e6))
        return {
            n: [*map(statistics.median, zip(*each, strict=True))] for n, each in results.items()
        }

    def memory(peak: float, tokens: int) -> list[str]:
        kv = (engine.bytes_for_a_token(tokens) - engine.bytes_for_a_token(0)) / 1e6
        return [f"{peak:.0f}", f"{peak - kv:.0f}"]

    def one_prompt(length: int, subject: HttpSubject) -> tuple[float, float]:
        # As token ids: text may come out a token longer, and then not fit.
        body = {"prompt": corpus.prompt(length), "max_tokens": NEW_TOKENS, "ignore_eos": True}
        first, *_, last = subject.time(body | {"temperature": 0}).arrivals
        return first, (NEW_TOKENS - 1) / (last - first)

    def burst(clients: int, subject: HttpSubject) -> workloads.Burst:
        prompts = [corpus.prompt(CLIENT_PROMPT_TOKENS) for _ in range(clients)]
        return workloads.burst(subject, prompts, NEW_TOKENS)

    sizes = ["Peak memory, MB", "Without KV"]
    rows = [["Prompt tokens", "First token, s", "GOP/s", "Decode, tokens/s", *sizes]]
    lengths = [
        (engine.input_processor.renderer.context >> halvings) - NEW_TOKENS
        for halvings in (3, 2, 1, 0)
    ]
    for n, (first, rate, peak) in in_turns({n: partial(one_prompt, n) for n in lengths}).items():
        speed = engine.operations_to_first_token(n) / first / 1e9
        cells = f"{n:,}", f"{first:.2f}", f"{speed:.0f}", f"{rate:.0f}"
        rows.append([*cells, *memory(peak, n + NEW_TOKENS)])
    common.publish("long prompts", arguments, *rows)

    latencies = ["First token p50, s", "p99", "Between tokens p50, s", "p99"]
    rows = [["Clients", "Tokens/s", *latencies, *sizes]]
    for n, (rate, *waits, peak) in in_turns({n: partial(burst, n) for n in CLIENTS}).items():
        cells = str(n), f"{rate:.0f}", *(f"{seconds:.3f}" for seconds in waits)
        rows.append([*cells, *memory(peak, n * (CLIENT_PROMPT_TOKENS + NEW_TOKENS))])
    common.publish("many clients", arguments, *rows)


if __name__ == "__main__":
    main()
