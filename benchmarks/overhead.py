"""What Python, sampling and HTTP add to a decode step: the server against bare native calls."""

import statistics
import time

import common
from common import Corpus
from servers import HttpSubject, headstart_command, running

from headstart.backends.base import Backend, Batch
from headstart.checkpoint.base import Source
from headstart.loader.loading import load
from headstart.settings import Settings

CONTEXT, NEW_TOKENS = 64, 64
SAMPLING = {
    "Greedy": {"temperature": 0},
    "Temperature 1": {"temperature": 1},
    "Temperature 0.7, top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "Temperature 1, top-p 0.95": {"temperature": 1, "top_p": 0.95},
}


def bare_step_seconds(backend: Backend) -> float:
    def batch(position: int) -> Batch:
        pages = range(position // backend.page_tokens + 1)
        return Batch.of_sequence([1], position, pages, backend.page_tokens)

    batches = [batch(position) for position in range(CONTEXT + NEW_TOKENS)]
    for index, each in enumerate(batches):
        if index == CONTEXT:
            start = time.perf_counter()
        backend.step(each)
        backend.compute_logits(0, 1)
    return (time.perf_counter() - start) / NEW_TOKENS


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=15)
    arguments = parser.parse_args()
    model, corpus = arguments.model, Corpus(arguments.model, arguments.text)
    *_, backend = load(Source(model), Settings(threads=arguments.threads))

    rows = [["", "Native calls alone, ms", "Streamed over HTTP, ms", "Overhead"]]
    with running(headstart_command(model, arguments.threads, "--no-speculation")) as server:
        subject = HttpSubject(server.url, model, corpus)
        for name, sampling in SAMPLING.items():
            pairs = []
            for _ in range(arguments.rounds):
                body = {"prompt": corpus.prompt(CONTEXT), "max_tokens": NEW_TOKENS + 1}
                first, *_, last = subject.time(body | sampling | {"ignore_eos": True}).arrivals
                pairs.append((bare_step_seconds(backend), (last - first) / NEW_TOKENS))
            medians = (statistics.median(each) for each in zip(*pairs, strict=True))
            share = statistics.median(1 - bare / served for bare, served in pairs)
            rows.append([name, *(f"{each * 1e3:.2f}" for each in medians), f"{share:.1%}"])
    common.publish(f"overhead {model.rpartition('/')[2]}", arguments, *rows)


if __name__ == "__main__":
    main()
