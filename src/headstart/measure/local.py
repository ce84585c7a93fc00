"""An in-process engine to benchmark, with the FLOPs and bytes that its requests need."""

import time
from collections.abc import Sequence
from dataclasses import replace

from headstart.deployment.opening import open_deployment
from headstart.engine.outputs import Completion
from headstart.loader.assembly import make_engine
from headstart.loader.loading import load
from headstart.measure.workloads import Timing
from headstart.model.layers import Attention
from headstart.settings import Settings


class LocalEngine:
    """A workloads.Subject, stepped by the calling thread. No prefix cache: every run is cold."""

    def __init__(
        self, name: str, settings: Settings, *, reserved_bytes: int = 0, use_artifact: bool = True
    ) -> None:
        with open_deployment(name, settings.revision) as deployment:
            settings = deployment.settings(settings)
            source = (
                deployment.source
                if use_artifact
                else replace(deployment.source, artifact_path=None)
            )
            self._model, self.input_processor, self.backend = load(source, settings, reserved_bytes)
        uncached = settings.model_copy(update={"prefix_cache": False, "cache_dir": None})
        self.engine = make_engine(self.backend, uncached)
        # Seconds by kind of op in the latest run: up to its first token, and after that.
        self.profiles: list[dict[str, float]] = []

    def __call__(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Timing]:
        options = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        self.profiles = []
        self.backend.take_profile()
        start = phase_start = time.perf_counter()
        requests = [self.input_processor.request(prompt, options) for prompt in prompts]
        deltas: dict[object, list[tuple[float, Completion]]] = {r: [] for r in requests}
        for sequence, delta in self.engine.run(requests):
            deltas[sequence.request].append((time.perf_counter() - start, delta))
            if not self.profiles:
                phase_start = self._end_phase(phase_start)
        self._end_phase(phase_start)
        return [
            Timing(
                [arrival for arrival, _ in output],
                sum(len(delta.token_ids) for _, delta in output),
                output[0][1].cached_tokens,
            )
            for output in deltas.values()
        ]

    @property
    def hardware(self) -> dict[str, object]:
        """The report's keys that say what it ran on."""
        backend = self.backend
        return {
            "backend": backend.name,
            "tensor_parallel": backend.tp_size,
            "processor": backend.processor,
            "isa": backend.kernels,
            "matrix_unit": backend.matrix_unit,
            "threads": backend.threads,
            "dtype": backend.dtype,
        }

    def operations_to_first_token(self, prompt_tokens: int) -> int:
        """Multiplications and additions in matrices and attention, for the rows that pass them."""
        model = self._model
        *layers, last = model.layers[: model.last_storing_layer + 1]
        weights = sum(layer.active_size for layer in layers) + last.mixer.linears[0].size
        attention = 0
        for mixer in (layer.mixer for layer in layers):
            if isinstance(mixer, Attention):  # a score and a value for each key that a query sees
                seen = min(mixer.scoring.window or prompt_tokens, prompt_tokens)
                attention += (
                    seen * (2 * prompt_tokens - seen) * mixer.heads.queries * mixer.heads.size
                )
        return 2 * (prompt_tokens * weights + attention + model.head.size)

    def bytes_for_a_token(self, context: int) -> int:
        """The bytes that one decode step reads: a token's weights, its state and the KV it sees."""
        backend, traffic = self.backend, self.backend.traffic
        pages = backend.groups.total * traffic.keys_seen(context) / backend.page_tokens
        pages += backend.state_pages
        return int(backend.weight_bytes * traffic.weights_read(1) + pages * backend.page_bytes)

    def _end_phase(self, phase_start: float) -> float:
        profile, now = self.backend.take_profile(), time.perf_counter()
        self.profiles.append(profile | {"python": now - phase_start - sum(profile.values())})
        return now
