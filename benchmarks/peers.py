"""OpenVINO, llama.cpp and ONNX Runtime: installing them, and running each at its best."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headstart.measure.workloads import Subject, Timing

_HERE = Path(__file__).parent


class Peers:
    def __init__(self, folder: Path, model: str, threads: int) -> None:
        subprocess.run([_HERE / "install-peers.sh", folder, model], check=True)
        self._folder, self._threads = folder.resolve(), threads
        self._converted = self._folder / "models" / model.rpartition("/")[2]
        self._environment = os.environ | {
            "CI": "true",  # turns OpenVINO's telemetry off
            "PYTHONPATH": str(self._folder / "bindings"),
            "LLAMA_CPP_LIB_PATH": str(self._folder / "llama.cpp" / "bin"),
        }

    def llama_server_command(self, *, one_stream: bool) -> list[object]:
        """Flash attention is better for prompts and bursts, and worse for decoding one stream."""
        cold = "--cache-ram", 0  # saving old prompts would only slow cold ones
        if one_stream:
            return self.llama_server_with(
                1, 3328, "--flash-attn", "off", "--ubatch-size", 128, *cold
            )
        return self.llama_server_with(8, 8 * 3328, "--flash-attn", "on", *cold)

    def llama_server_with(self, slots: int, tokens: int, *flags: object) -> list[object]:
        return [
            self._folder / "llama.cpp" / "bin" / "llama-server",
            *("--model", self._converted / "q8_0.gguf", "--threads", self._threads),
            *("--parallel", slots, "--ctx-size", tokens, *flags),
        ]

    @contextmanager
    def openvino(self) -> Iterator[Subject]:
        """In a process of its own, but without HTTP or tokenizing, which flatters it a little."""
        with subprocess.Popen(
            self._worker("time-openvino", "openvino"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment,
        ) as worker:

            def subject(prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Timing]:
                print(json.dumps([prompts, new_tokens]), file=worker.stdin, flush=True)
                return [Timing(*json.loads(worker.stdout.readline()))] * len(prompts)

            yield subject

    def logits(self, peer: str, tokens: Sequence[int]) -> NDArray[np.float32]:
        weights = {"openvino": "openvino", "llama.cpp": "q8_0.gguf"}[peer]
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
        return [*map(str, (python, script, job, self._converted / weights, self._threads))]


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
        env=os.environ | {"CI": "true"},  # turns OpenVINO's telemetry off
    ) as worker:

        def ask(message: object) -> Any:
            print(json.dumps(message), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield ask
