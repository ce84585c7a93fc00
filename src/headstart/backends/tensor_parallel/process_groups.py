"""Builds torch process groups directly, through constructors that torch does not document.

The documented `init_process_group` sets the process's default group, which belongs to the
application. Only this module relies on torch's internals, and pyproject.toml caps torch for it.
"""

import os
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as distributed

from headstart.machine import RankInfo


def nccl_group(store: Any, place: RankInfo, timeout: timedelta) -> Any:
    if place.on_one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Otherwise NCCL's watchdog kills the process on an error, where only its requests should fail.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    torch.cuda.set_device(place.local_rank)
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return distributed.ProcessGroupNCCL(store, place.rank, place.ranks, options)


def gloo_group(store: Any, place: RankInfo, timeout: timedelta) -> Any:
    with patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "lo"} if place.on_one_host else {}):
        return distributed.ProcessGroupGloo(store, place.rank, place.ranks, timeout)
