"""The Backend that the engine sees when a model is sharded over several processes."""

import weakref
from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headstart.backends.base import Backend, BackendConfig, Batch, Ceilings, Draw, PageBytes
from headstart.backends.tensor_parallel import group
from headstart.backends.tensor_parallel.channel import Message
from headstart.backends.tensor_parallel.rank import LOAD_ERRORS, load_arguments
from headstart.checkpoint.base import Source
from headstart.errors import SettingsError
from headstart.model.layers import Model
from headstart.model.rankers import Floats
from headstart.model.sharding import plan_shards


class TensorParallelBackend(Backend):
    """Broadcasts each call to all the ranks. An exported page is their pages, concatenated."""

    def __init__(self, source: Source, model: Model, backend_config: BackendConfig) -> None:
        super().__init__(model, backend_config._replace(observes_keys=False))
        self._specs = plan_shards(model.config, self.tp_size)
        on_gpus = self.name == "torch" and torch.cuda.is_available()
        self._group, self._model_id = group.join(self.tp_size, on_gpus=on_gpus)
        release = weakref.finalize(self, self._group.release, self._model_id)

        arguments, arrays = load_arguments(source, backend_config)
        sizes = [reply.payload for reply in self._broadcast("load", *arguments, arrays=arrays)]
        for rank, reply in enumerate(sizes):
            if "error" in reply:
                release()
                raise LOAD_ERRORS[reply["error"]](f"Rank {rank}: {reply['reason']}")
        # Ranks that replay graphs pad their rows, so they could never sum with one that does not.
        if self.name == "torch" and len(kernels := {each["kernels"] for each in sizes}) > 1:
            release()
            raise SettingsError(
                f"Some ranks run {' kernels, and others '.join(sorted(kernels))} kernels. Make "
                "Triton work on every host, as its warning says, or leave out the older GPUs."
            )
        self._page_ends = list(accumulate(each["page_bytes"] for each in sizes))
        self.num_pages = min(each["num_pages"] for each in sizes)
        self.page_bytes = self._page_ends[-1]
        self.weight_bytes = sum(each["weight_bytes"] for each in sizes)

        self._local = local = self._group.local.backends[self._model_id]
        self.policy, self.processor, self.kernels = local.policy, local.processor, local.kernels
        self.matrix_unit = local.matrix_unit
        self.threads, self.step_tokens = local.threads, local.step_tokens
        self.samples, self.on_accelerator = local.samples, local.on_accelerator

    def step(self, batch: Batch) -> None:
        self._broadcast("step", arrays=batch)

    def sample(self, draws: Sequence[Draw | None]) -> list[int]:
        return list(self._broadcast("sample", *draws)[0].payload)

    def compute_logits(self, first: int, count: int) -> Floats:
        return np.hstack(self._gather_arrays("compute_logits", first, count))

    def copy_page(self, source: int, target: int) -> None:
        self._broadcast("copy_page", source, target)

    def export_page(self, page: int) -> PageBytes:
        return np.concatenate(self._gather_arrays("export_page", page))

    def import_page(self, page: int, content: PageBytes) -> None:
        parts = np.split(content, self._page_ends[:-1])
        self._group.call([Message(["import_page", self._model_id, page], [part]) for part in parts])

    def numerics(self) -> bytes:
        ids = [reply.payload for reply in self._broadcast("numerics")]
        return sha256(" ".join(ids).encode()).digest()

    def measure_ceilings(self) -> Ceilings:
        each = [reply.payload for reply in self._broadcast("measure_ceilings")]
        return Ceilings(*np.sum(each, axis=0).tolist())

    def warm_up(self) -> None:
        self._broadcast("warm_up")

    def map_pages(self, count: int) -> None:
        self._broadcast("map_pages", count)

    def watch(self, on_failure: Callable[[str], None]) -> None:
        self._group.watch(self._model_id, on_failure)

    def key_moments(self) -> NDArray[np.float64]:
        by_rank = zip(self._specs, self._gather_arrays("key_moments"), strict=True)
        distinct = {spec.kv_heads: moments for spec, moments in by_rank}
        return np.concatenate(list(distinct.values()), axis=1)

    def take_profile(self) -> dict[str, float]:
        return self._local.take_profile()

    def take_stages(self) -> dict[str, float]:
        # Timing turns CUDA graphs off, so every rank must start it together.
        return dict(self._broadcast("take_stages")[0].payload)

    def _broadcast(
        self, method: str, *arguments: object, arrays: Sequence[Any] = ()
    ) -> list[Message]:
        command = Message([method, self._model_id, *arguments], arrays)
        return self._group.call([command] * self.tp_size)

    def _gather_arrays(self, method: str, *arguments: object) -> list[NDArray[Any]]:
        return [reply.arrays[0] for reply in self._broadcast(method, *arguments)]
