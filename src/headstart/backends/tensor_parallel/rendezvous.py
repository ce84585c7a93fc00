"""Connects the ranks: rank 0 spawns the workers, or they find it through torchrun's store."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as distributed

from headstart.backends.tensor_parallel.channel import Channel
from headstart.errors import EngineError
from headstart.machine import RankInfo
from headstart.scratch import scratch_folder

# Rank 0 may have a model to download first.
_TIMEOUT = timedelta(hours=1)
_ADDRESS_KEY, _TOKEN_BYTES = "address", 16
_LOOPBACK = "127.0.0.1"
_WORKER_MODULE = "headstart.backends.tensor_parallel.worker"


class Rendezvous(NamedTuple):
    """What rank 0 holds once every worker has connected."""

    rank_info: RankInfo
    store: Any  # torch's key-value store, through which the process group is set up
    channels: list[Channel]  # to ranks 1 and up


def spawn_workers(tp_size: int, cleanup: ExitStack) -> Rendezvous:
    """Workers open no port, and exit when their channel closes, even if this process is killed."""
    folder = cleanup.enter_context(scratch_folder())
    path, channels = Path(folder) / "store", []
    # The same packages as here, whatever this process has added to its path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for rank in range(1, tp_size):
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (rank, tp_size, theirs.fileno(), path))
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER_MODULE, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # so that Ctrl-C lets running requests finish
            )
        cleanup.callback(child.wait)
        cleanup.callback(child.kill)
        channels.append(Channel(ours))
    return Rendezvous(RankInfo(0, tp_size, 0, tp_size), file_store(path, tp_size), channels)


def file_store(path: Path, tp_size: int) -> Any:
    return distributed.FileStore(str(path), tp_size)


def accept_torchrun_workers(rank_info: RankInfo) -> Rendezvous:
    store, token = _torchrun_store(), secrets.token_bytes(_TOKEN_BYTES)
    channels: dict[int, Channel] = {}
    with _listener(rank_info) as listener:
        store.set(_ADDRESS_KEY, json.dumps([listener.getsockname()[1], token.hex()]))
        listener.settimeout(600)
        while len(channels) < rank_info.tp_size - 1:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise EngineError(
                    f"Only {len(channels) + 1} of {rank_info.tp_size} ranks have joined. Run the "
                    "same command on every host, and let them reach each other."
                ) from None
            if (rank := _authenticate(connection, token)) is not None:
                channels[rank] = Channel(connection)
    return Rendezvous(rank_info, store, [channels[rank] for rank in sorted(channels)])


def connect_to_rank_0(rank_info: RankInfo) -> tuple[Any, Channel]:
    store = _torchrun_store()
    port, token = json.loads(store.get(_ADDRESS_KEY))
    host = _LOOPBACK if _is_on_one_host(rank_info) else os.environ["MASTER_ADDR"]
    connection = socket.create_connection((host, port))
    connection.sendall(bytes.fromhex(token) + rank_info.rank.to_bytes(2))
    return store, Channel(connection)


def _authenticate(connection: socket.socket, token: bytes) -> int | None:
    """The peer's rank, or None if it lacks the token, as a port scanner would."""
    try:
        connection.settimeout(5)
        greeting = connection.recv(_TOKEN_BYTES + 2, socket.MSG_WAITALL)
        connection.settimeout(None)
    except OSError:
        greeting = b""
    if secrets.compare_digest(greeting[:-2], token):
        return int.from_bytes(greeting[-2:])
    connection.close()
    return None


def _torchrun_store() -> Any:
    store, _, _ = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    return distributed.PrefixStore(f"headstart/{attempt}", store)


def _is_on_one_host(rank_info: RankInfo) -> bool:
    return rank_info.on_one_host or os.environ["MASTER_ADDR"] in (_LOOPBACK, "localhost")


def _listener(rank_info: RankInfo) -> socket.socket:
    """With several hosts, listen on every interface, since MASTER_ADDR may resolve to loopback."""
    if _is_on_one_host(rank_info):
        return socket.create_server((_LOOPBACK, 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))
