"""An embedding model beside ONNX Runtime and OpenVINO: one query, many passages, and the error."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import in_turns, parser, publish
from peers import encoder_worker

from headstart import LLM

PASSAGES, PASSAGE_WORDS, QUERIES, QUERY_WORDS, SAMPLES = 1000, (40, 140), 200, (4, 12), 64
REFERENCE = "ONNX Runtime, fp32"
Calls = list[list[str]]


def excerpts(words: list[str], count: int, sizes: tuple[int, int]) -> list[str]:
    starts = (random.randrange(len(words) - sizes[1]) for _ in range(count))
    return [" ".join(words[start : start + random.randint(*sizes)]) for start in starts]


def worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def main() -> None:
    options = parser(__doc__)
    options.set_defaults(model="sentence-transformers/all-MiniLM-L6-v2")
    arguments = options.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else " ".join(topics.values())
    words = text.split()
    random.seed(0)
    loads: dict[str, Calls] = {
        "query": [[each] for each in excerpts(words, QUERIES, QUERY_WORDS)],
        "passages": [excerpts(words, PASSAGES, PASSAGE_WORDS)],
    }
    embeddings: dict[tuple[str, str], np.ndarray] = {}

    with (
        LLM(arguments.model, threads=arguments.threads) as llm,
        encoder_worker(arguments.peers, arguments.model, arguments.threads, llm.context) as ask,
        tempfile.TemporaryDirectory() as folder,
    ):

        def ours(load: str) -> float:
            seconds, results = [], []
            for texts in loads[load]:
                start = time.perf_counter()
                results.append(llm.embed(texts, truncate=True))
                seconds.append(time.perf_counter() - start)
            embeddings["Headstart, int8", load] = np.concatenate(results)
            return statistics.median(seconds)

        def theirs(name: str, load: str) -> float:
            seconds = ask([name, loads[load], str(path := Path(folder, "embeddings.npy"))])
            embeddings[name, load] = np.load(path)
            return seconds

        subjects: dict[str, Callable[[str], float]] = {"Headstart, int8": ours}
        subjects |= {n: partial(theirs, n) for n in ask(excerpts(words, SAMPLES, PASSAGE_WORDS))}
        figures = {
            load: in_turns({n: partial(run, load) for n, run in subjects.items()}, arguments.rounds)
            for load in loads
        }

    def row(name: str) -> list[str]:
        query, passages = (figures[load][name] for load in loads)
        cosine = min(worst_cosine(embeddings[name, x], embeddings[REFERENCE, x]) for x in loads)
        return [name, f"{1e3 * query:.2f} ms", f"{passages:.2f} s", f"{cosine:.4f}"]

    def lead(load: str) -> str:
        own, *others = figures[load].values()
        return f"**{min(others) / own:.2f}x**"

    publish(
        f"embeddings {arguments.model.rpartition('/')[2]}",
        arguments,
        ["", "One query", f"{PASSAGES:,} passages", "Worst cosine with fp32"],
        *map(row, subjects),
        ["Headstart against the fastest", *map(lead, loads), ""],
    )


if __name__ == "__main__":
    main()
