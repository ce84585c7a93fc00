"""The all-reduce: NCCL between GPUs, and gloo between CPUs."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from headstart.backends.tensor_parallel.process_groups import gloo_group, nccl_group
from headstart.errors import EngineError
from headstart.machine import RankInfo

_TIMEOUT = timedelta(minutes=10)  # a last resort: Group's watchdog fires first
_POLL_INTERVAL = timedelta(seconds=0.5)


class Collective:
    """An all-reduce that can be aborted when a rank dies."""

    def __init__(self, store: Any, rank_info: RankInfo, *, on_gpus: bool) -> None:
        self._on_gpus, self._is_aborted = on_gpus, False
        self._group = (nccl_group if on_gpus else gloo_group)(store, rank_info, _TIMEOUT)

    def all_reduce(self, partial_sums: Any) -> None:
        """Sum a tensor or a numpy array over the ranks, in place."""
        work = self._group.allreduce([torch.as_tensor(partial_sums)])
        # Gloo cannot be interrupted, and would wait out its timeout for a host that has vanished.
        while not self._on_gpus and not work.is_completed():
            if self._is_aborted:
                raise EngineError("A rank has ended.")
            with suppress(RuntimeError):
                work.wait(_POLL_INTERVAL)
        work.wait()

    def abort(self) -> None:
        """Called from another thread, to end an all-reduce that can never finish."""
        self._is_aborted = True
        if self._on_gpus:  # NCCL's abort blocks while a CUDA graph holds one of its collectives
            threading.Thread(target=self._group.abort, daemon=True).start()
