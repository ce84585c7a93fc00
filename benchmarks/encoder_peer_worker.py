"""encoder_peer_worker.py MODEL FOLDER THREADS MAX_TOKENS: ONNX Runtime and OpenVINO, as embedders.

It runs in the peers' environment. Its first line of input has sample passages, with which it
calibrates OpenVINO's int8 and finds each peer's best batches. It answers with the peers' names.
Each later line is [peer, calls, path], where a call is a list of texts. It answers with the median
seconds of a call, and saves the embeddings.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import local

import numpy as np

BATCH_SIZES = 1, 2, 4, 8, 32
Feed = dict[str, np.ndarray]
Run = Callable[[Feed], np.ndarray]


def onnx_runtime(path: Path, threads: int, streams: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // streams
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def openvino_runtime(path: Path, threads: int, streams: int) -> Run:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
    compiled, own = openvino.Core().compile_model(path, "CPU", settings), local()

    def run(feed: Feed) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(feed, share_inputs=True)[0]

    return run


PEERS = {
    "ONNX Runtime, fp32": (onnx_runtime, "fp32.onnx"),
    "ONNX Runtime, int8": (onnx_runtime, "int8.onnx"),
    "OpenVINO, fp32": (openvino_runtime, "fp32.xml"),
    "OpenVINO, dynamic int8": (openvino_runtime, "dynamic-int8.xml"),
    "OpenVINO, calibrated int8": (openvino_runtime, "static-int8.xml"),
}


def padded(texts: list[list[int]], pad: int) -> Feed:
    ids = np.full((len(texts), max(map(len, texts))), pad)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    return {"ids": ids, "mask": (ids != pad).astype(np.int64)}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Peer:
    """One text takes all threads. Many are sorted by length, and batched in the fastest way."""

    def __init__(self, load: Callable[[int], Run], threads: int, tokenizer, pad: int) -> None:
        self._tokenizer, self._pad, self._pool = tokenizer, pad, ThreadPoolExecutor(threads)
        self._runs = {streams: load(streams) for streams in {1, threads}}
        self.best = 1, 1  # streams, and texts in a batch

    def tune(self, samples: list[str]) -> None:
        ways = [(streams, size) for streams in self._runs for size in BATCH_SIZES]
        self.best = min(
            ways, key=lambda way: min(seconds(partial(self.embed, samples, way)) for _ in range(2))
        )

    def embed(self, texts: list[str], way: tuple[int, int] | None = None) -> np.ndarray:
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        if len(ids) == 1:
            return self._runs[1](padded(ids, self._pad))
        streams, size = way or self.best
        order = np.argsort([len(each) for each in ids])
        feeds = [
            padded([ids[i] for i in order[first : first + size]], self._pad)
            for first in range(0, len(ids), size)
        ]
        results = (map if streams == 1 else self._pool.map)(self._runs[streams], feeds)
        return np.concatenate([*results])[np.argsort(order)]


def serve(model: str, folder: Path, threads: int, max_tokens: int) -> None:
    from transformers import AutoTokenizer

    replies, sys.stdout = sys.stdout, sys.stderr  # NNCF prints its progress
    loaded, samples = AutoTokenizer.from_pretrained(model), json.loads(input())
    tokenizer, pad = loaded.backend_tokenizer, loaded.pad_token_id
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    if not (folder / "dynamic-int8.xml").exists():
        from encoder_peer_models import convert

        folder.mkdir(parents=True, exist_ok=True)
        convert(model, folder, [padded([tokenizer.encode(text).ids], pad) for text in samples])
    peers = {}
    for name, (runtime, file) in PEERS.items():
        peers[name] = Peer(partial(runtime, folder / file, threads), threads, tokenizer, pad)
        peers[name].tune(samples)
        print(f"{name}: (streams, batch) = {peers[name].best}")
    print(json.dumps([*peers]), file=replies, flush=True)
    for name, calls, path in map(json.loads, sys.stdin):
        times, embeddings = [], []
        for texts in calls:
            start = time.perf_counter()
            embeddings.append(peers[name].embed(texts))
            times.append(time.perf_counter() - start)
        np.save(path, np.concatenate(embeddings))
        print(statistics.median(times), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
