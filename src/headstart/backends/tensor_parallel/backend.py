"""A backend whose every call goes to all the ranks. A page is their pages, end to end."""

import weakref
from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headstart.backends.base import Backend, BackendConfig, Batch, Ceilings, PageBytes
from headstart.backends.tensor_parallel import group
from headstart.backends.tensor_parallel.channel import Message
from headstart.backends.tensor_parallel.rank import REFUSALS, describe
from headstart.checkpoint.base import Source
from headstart.model.rankers import Floats
from headstart.model.sharding import shares
from headstart.model.weights import Model


class SplitBackend(Backend):
    def __init__(self, source: Source, model: Model, backend_config: BackendConfig) -> None:
        super().__init__(model, backend_config._replace(observes_keys=False))
        self._shares = shares(model.config, self.ranks)
        on_gpus = self.name == "torch" and torch.cuda.is_available()
        self._group, self._number = group.join(self.ranks, on_gpus=on_gpus)
        leave = weakref.finalize(self, self._group.leave, self._number)

        words, arrays = describe(source, backend_config)
        sizes = [reply.words for reply in self._tell("load", *words, arrays=arrays)]
        for rank, reply in enumerate(sizes):
            if "refusal" in reply:
                leave()
                raise REFUSALS[reply["refusal"]](f"Rank {rank}: {reply['reason']}")
        self._page_ends = list(accumulate(each["page_bytes"] for each in sizes))
        self.num_pages, self.page_bytes = (
            min(each["num_pages"] for each in sizes),
            self._page_ends[-1],
        )
        self.weight_bytes = sum(each["weight_bytes"] for each in sizes)

        self._own = own = self._group.own.shares[self._number]
        self.policy, self.processor, self.kernels = own.policy, own.processor, own.kernels
        self.threads, self.step_tokens = own.threads, own.step_tokens

    def step(self, batch: Batch) -> None:
        self._tell("step", arrays=batch)

    def compute_logits(self, first: int, count: int) -> Floats:
        return np.hstack(self._collect("compute_logits", first, count))

    def copy_page(self, source: int, target: int) -> None:
        self._tell("copy_page", source, target)

    def export_page(self, page: int) -> PageBytes:
        return np.concatenate(self._collect("export_page", page))

    def import_page(self, page: int, content: PageBytes) -> None:
        words, parts = ["import_page", self._number, page], np.split(content, self._page_ends[:-1])
        self._group.ask([Message(words, [part]) for part in parts])

    def numerics(self) -> bytes:
        return sha256(" ".join(reply.words for reply in self._tell("numerics")).encode()).digest()

    def measure_ceilings(self) -> Ceilings:
        each = [reply.words for reply in self._tell("measure_ceilings")]
        return Ceilings(*np.sum(each, axis=0).tolist())

    def warm_up(self) -> None:
        self._tell("warm_up")

    def map_pages(self, count: int) -> None:
        self._tell("map_pages", count)

    def watch(self, on_failure: Callable[[str], None]) -> None:
        self._group.watch(self._number, on_failure)

    def key_moments(self) -> NDArray[np.float64]:
        by_rank = zip(self._shares, self._collect("key_moments"), strict=True)
        distinct = {share.kv_heads: moments for share, moments in by_rank}
        return np.concatenate(list(distinct.values()), axis=1)

    def take_profile(self) -> dict[str, float]:
        return self._own.take_profile()

    def take_stages(self) -> dict[str, float]:
        return dict(self._tell("take_stages")[0].words)  # timing may change how a rank steps

    def _tell(self, verb: str, *words: object, arrays: Sequence[Any] = ()) -> list[Message]:
        return self._group.ask([Message([verb, self._number, *words], arrays)] * self.ranks)

    def _collect(self, verb: str, *words: object) -> list[NDArray[Any]]:
        return [reply.arrays[0] for reply in self._tell(verb, *words)]
