"""The all-reduce: NCCL between GPUs, and gloo between CPUs."""

import os
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as distributed

from headstart.errors import EngineError
from headstart.machine import RankInfo

_TIMEOUT = timedelta(minutes=10)  # the group of ranks gives up sooner
_GLANCE = timedelta(seconds=0.5)


class Collective:
    """A process group of its own, which leaves torch's default one to the application."""

    def __init__(self, store: Any, place: RankInfo, *, on_gpus: bool) -> None:
        self._on_gpus, self._is_abandoned = on_gpus, False
        on_one_host = place.local_ranks == place.ranks
        if on_gpus:
            if on_one_host:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            # Or NCCL's watchdog would end the process, rather than let its requests fail.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            torch.cuda.set_device(place.local_rank)
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            self._group = distributed.ProcessGroupNCCL(store, place.rank, place.ranks, options)
        else:
            with patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "lo"} if on_one_host else {}):
                self._group = distributed.ProcessGroupGloo(store, place.rank, place.ranks, _TIMEOUT)

    def all_reduce(self, terms: Any) -> None:
        """In place, of a tensor or a numpy array."""
        work = self._group.allreduce([torch.as_tensor(terms)])
        # Gloo cannot be interrupted, and would wait out its timeout for a host that has vanished.
        while not self._on_gpus and not work.is_completed():
            if self._is_abandoned:
                raise EngineError("A rank has ended.")
            with suppress(RuntimeError):
                work.wait(_GLANCE)
        work.wait()

    def abandon(self) -> None:
        """From another thread: ends an all-reduce that can never finish."""
        self._is_abandoned = True
        if self._on_gpus:  # this does not return while any graph holds one of its collectives
            threading.Thread(target=self._group.abort, daemon=True).start()
