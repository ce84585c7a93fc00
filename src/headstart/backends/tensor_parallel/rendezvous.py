"""How the ranks find each other: as children of rank 0, or through torchrun's store."""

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


class Meeting(NamedTuple):
    place: RankInfo
    store: Any
    channels: list[Channel]  # to ranks 1 and up


def start_children(ranks: int, cleanup: ExitStack) -> Meeting:
    """They have no port, and end as soon as their channel does, even if this process is killed."""
    folder = cleanup.enter_context(scratch_folder())
    path, channels = Path(folder) / "store", []
    # The same packages as here, whatever this process has added to its path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for rank in range(1, ranks):
        ours, theirs = socket.socketpair()
        with theirs:
            words = map(str, (rank, ranks, theirs.fileno(), path))
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "headstart.backends.tensor_parallel.worker", *words],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # so that Ctrl-C lets running requests finish
            )
        cleanup.callback(child.wait)
        cleanup.callback(child.kill)
        channels.append(Channel(ours))
    return Meeting(RankInfo(0, ranks, 0, ranks), file_store(path, ranks), channels)


def file_store(path: Path, ranks: int) -> Any:
    return distributed.FileStore(str(path), ranks)


def await_torchruns(place: RankInfo) -> Meeting:
    store, token = _torchrun_store(), secrets.token_bytes(_TOKEN_BYTES)
    channels: dict[int, Channel] = {}
    with _listener(place) as listener:
        store.set(_ADDRESS_KEY, json.dumps([listener.getsockname()[1], token.hex()]))
        listener.settimeout(600)
        while len(channels) < place.ranks - 1:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise EngineError(
                    f"Only {len(channels) + 1} of {place.ranks} ranks have joined. Run the same "
                    "command on every host, and let them reach each other."
                ) from None
            if (rank := _introduction(connection, token)) is not None:
                channels[rank] = Channel(connection)
    return Meeting(place, store, [channels[rank] for rank in sorted(channels)])


def join_rank_0(place: RankInfo) -> tuple[Any, Channel]:
    store = _torchrun_store()
    port, token = json.loads(store.get(_ADDRESS_KEY))
    host = _LOOPBACK if _is_on_one_host(place) else os.environ["MASTER_ADDR"]
    connection = socket.create_connection((host, port))
    connection.sendall(bytes.fromhex(token) + place.rank.to_bytes(2))
    return store, Channel(connection)


def _introduction(connection: socket.socket, token: bytes) -> int | None:
    """Its rank, unless it is a stranger, such as a port scanner."""
    try:
        connection.settimeout(5)
        said = connection.recv(_TOKEN_BYTES + 2, socket.MSG_WAITALL)
        connection.settimeout(None)
    except OSError:
        said = b""
    if secrets.compare_digest(said[:-2], token):
        return int.from_bytes(said[-2:])
    connection.close()
    return None


def _torchrun_store() -> Any:
    store, _, _ = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    return distributed.PrefixStore(f"headstart/{attempt}", store)


def _is_on_one_host(place: RankInfo) -> bool:
    return place.on_one_host or os.environ["MASTER_ADDR"] in (_LOOPBACK, "localhost")


def _listener(place: RankInfo) -> socket.socket:
    """Between hosts, on every interface: here, MASTER_ADDR may well resolve to loopback."""
    if _is_on_one_host(place):
        return socket.create_server((_LOOPBACK, 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))
