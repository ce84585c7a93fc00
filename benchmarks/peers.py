"""OpenVINO, llama.cpp and ONNX Runtime: installing them, and running each at its best."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headstart.measure.workloads import Timing

_HERE = Path(__file__).parent
Q8_0 = "q8_0.gguf"
_NO_TELEMETRY = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}  # for OpenVINO, and for ONNX Runtime


def _ask(worker: subprocess.Popen[str], message: object) -> Any:
    """Sends a worker a line of JSON, and returns its answer."""
    print(json.dumps(message), file=worker.stdin, flush=True)
    answer = json.loads(worker.stdout.readline())
    time.sleep(0.1)  # ONNX Runtime's threads spin for 40 ms more, into the next engine's turn
    return answer


class Worker:
    """A peer_worker.py that times prompts."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process, self.pid = process, process.pid

    def __call__(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Timing]:
        return [Timing(*_ask(self._process, [prompts, new_tokens]))] * len(prompts)


class Peers:
    def __init__(self, folder: Path, model: str, threads: int, extra: str = "") -> None:
        """`extra` is int4 or onnx, as install-peers.sh takes it."""
        subprocess.run([_HERE / "install-peers.sh", folder, model, extra], check=True)
        self._folder, self._threads = folder.resolve(), threads
        self._converted = self._folder / "models" / model.rpartition("/")[2]
        self._environment = os.environ | {
            **_NO_TELEMETRY,
            "PYTHONPATH": str(self._folder / "bindings"),
            "LLAMA_CPP_LIB_PATH": str(self._folder / "llama.cpp" / "bin"),
        }

    def path(self, weights: str) -> Path:
        """Of a file or folder that install-peers.sh made from the model."""
        return self._converted / weights

    def llama_server_command(
        self, *, one_stream: bool, weights: str = Q8_0, slots: int = 8
    ) -> list[object]:
        """Flash attention is better for prompts and bursts, and worse for decoding one stream."""
        cold = "--cache-ram", 0  # saving old prompts would only slow cold ones
        if one_stream:
            return self.llama_server_with(
                1, 3328, "--flash-attn", "off", "--ubatch-size", 128, *cold, weights=weights
            )
        return self.llama_server_with(
            slots, slots * 3328, "--flash-attn", "on", *cold, weights=weights
        )

    def llama_server_with(
        self, slots: int, tokens: int, *flags: object, weights: str = Q8_0
    ) -> list[object]:
        return [
            self._folder / "llama.cpp" / "bin" / "llama-server",
            *("--model", self.path(weights), "--threads", self._threads),
            *("--parallel", slots, "--ctx-size", tokens, *flags),
        ]

    @contextmanager
    def timed(self, peer: str, weights: str) -> Iterator[Worker]:
        """In a process of its own, but without HTTP or tokenizing, which flatters it a little."""
        with subprocess.Popen(
            self._worker(f"time-{peer}", weights),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment,
        ) as worker:
            yield Worker(worker)

    def logits(self, peer: str, tokens: Sequence[int], weights: str) -> NDArray[np.float32]:
        with tempfile.NamedTemporaryFile(suffix=".npy") as result:
            subprocess.run(
                self._worker(f"score-{peer}", weights),
                input=json.dumps([tokens, result.name]).encode(),
                env=self._environment,
                check=True,
            )
            return np.load(result.name)

    def _worker(self, job: str, weights: str) -> list[str]:
        python, script = self._folder / "venv" / "bin" / "python", _HERE / "peer_worker.py"
        return [*map(str, (python, script, job, self.path(weights), self._threads))]


@contextmanager
def encoder_worker(
    folder: Path, model: str, threads: int, max_tokens: int
) -> Iterator[Callable[[object], Any]]:
    """Gives a function that sends a line to encoder_peer_worker.py, and returns its answer."""
    subprocess.run([_HERE / "install-peers.sh", folder], check=True)
    converted = folder / "models" / model.rpartition("/")[2]
    script = folder / "venv" / "bin" / "python", _HERE / "encoder_peer_worker.py"
    with subprocess.Popen(
        [*map(str, (*script, model, converted, threads, max_tokens))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | _NO_TELEMETRY,
    ) as worker:
        yield partial(_ask, worker)
