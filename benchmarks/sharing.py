"""Several models in one server: a stream's longest pause, and how long a short query waits."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

import common
import httpx
from servers import HttpSubject, headstart_command, running

SECONDS, STREAM_TOKENS = 5.0, 4000
PASSAGES, PASSAGE_TOKENS, PROMPT_TOKENS = 64, 100, 3000
QUERY = "How is an exception raised again?"

Load = Callable[[], object]


@contextmanager
def repeating(loads: Sequence[Load]) -> Iterator[None]:
    """Sends each of these again and again, on a thread of its own."""
    enough = threading.Event()

    def repeat(load: Load) -> None:
        while not enough.is_set():
            load()

    with ThreadPoolExecutor(len(loads) + 1) as pool:
        senders = [pool.submit(repeat, load) for load in loads]
        try:
            yield
        finally:
            enough.set()
        for sender in senders:
            sender.result()


def pauses(subject: HttpSubject, loads: Sequence[Load]) -> list[float]:
    """The seconds between the pieces of one stream. It repeats a token, so it does not end."""
    token = subject.corpus.tokens[0]
    body = {"prompt": "1", "max_tokens": STREAM_TOKENS, "logit_bias": {token: 100}}
    with subject.following(body) as arrivals:
        while len(arrivals) < 2:
            time.sleep(0.01)
        with repeating(loads):
            time.sleep(SECONDS)
            return [after - before for before, after in pairwise(arrivals[:])]


def waits(query: Load, loads: Sequence[Load]) -> list[float]:
    """The seconds that each of a series of queries takes, with no stream."""
    seconds, until = [], time.monotonic() + SECONDS
    with repeating(loads):
        while time.monotonic() < until:
            time.sleep(SECONDS / 37)  # out of step with the engines
            start = time.perf_counter()
            query()
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = common.parser(__doc__)
    common.add_encoders(parser)
    arguments = parser.parse_args()
    corpus = common.Corpus(arguments.model, arguments.text)
    passages = [corpus.spell(corpus.prompt(PASSAGE_TOKENS)) for _ in range(PASSAGES)]
    # Without drafts, each piece of the stream is one token.
    flags = arguments.embedder, arguments.reranker, "--no-speculation"
    with (
        running(headstart_command(arguments.model, arguments.threads, *flags)) as server,
        httpx.Client(base_url=server.url, timeout=600) as http,
    ):
        subject = HttpSubject(server.url, arguments.model, corpus)

        def post(path: str, **body: object) -> None:
            http.post(path, json=body).raise_for_status()

        def embed(texts: Sequence[str] = passages) -> None:
            post("/v1/embeddings", input=texts, truncate=True, encoding_format="base64")

        def rerank() -> None:
            post("/v1/rerank", query=QUERY, documents=passages, return_documents=False)

        def prefill() -> None:
            post("/v1/completions", prompt=corpus.prompt(PROMPT_TOKENS), max_tokens=1)

        for warm_up in (embed, rerank, prefill):
            warm_up()
        rows = []
        for name, loads in {
            "Nothing": [],
            "Embedding passages": [embed],
            "Reranking passages": [rerank],
            f"Prefilling prompts of {PROMPT_TOKENS:,} tokens": [prefill],
            "All three": [embed, rerank, prefill],
        }.items():
            streams = [pauses(subject, loads) for _ in range(arguments.rounds)]
            queries = waits(lambda: embed([QUERY]), loads)
            figures = (
                1e3 * median(map(max, streams)),
                median(len(each) / sum(each) for each in streams),
                1e3 * median(queries),
                1e3 * max(queries),
            )
            rows.append([name, *(f"{figure:.0f}" for figure in figures)])
    heading = [
        "Meanwhile",
        "A stream's longest pause, ms",
        "Its tokens a second",
        "Embedding a query, median ms",
        "Longest, ms",
    ]
    note = (
        f"With {arguments.embedder} and {arguments.reranker}, and the default `--max-stall` of "
        "200 ms. The queries are sent while nothing streams."
    )
    common.publish("sharing", arguments, heading, *rows, note=note)


if __name__ == "__main__":
    main()
