"""The main loop of a worker, which is any rank except 0: execute commands until told to exit."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from headstart.backends.tensor_parallel import rendezvous
from headstart.backends.tensor_parallel.channel import Channel, Message
from headstart.backends.tensor_parallel.collective import Collective
from headstart.backends.tensor_parallel.rank import Rank
from headstart.machine import RankInfo

SHUTDOWN = Message("shutdown")


def run_torchrun_worker(rank_info: RankInfo) -> NoReturn:
    store, channel = rendezvous.connect_to_rank_0(rank_info)
    # torchrun signals every rank, but rank 0 still needs this one to finish its requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _run_worker(rank_info, store, channel)


def _run_worker(rank_info: RankInfo, store: Any, channel: Channel) -> NoReturn:
    commands: SimpleQueue[Message] = SimpleQueue()

    def listen() -> None:
        with suppress(OSError):
            while (command := channel.receive()).payload != SHUTDOWN.payload:
                commands.put(command)
            os._exit(0)
        os._exit(1)  # the main thread may be inside a collective, where nothing else reaches it

    threading.Thread(target=listen, daemon=True).start()
    try:
        channel.send(Message())
        collective = Collective(store, rank_info, on_gpus=commands.get().payload)
        rank = Rank(rank_info, collective.all_reduce)
        while True:
            channel.send(rank.execute(commands.get()))
    except Exception:
        # If another rank failed first, the channel soon closes, and we exit without a traceback.
        time.sleep(0.5)
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    rank, tp_size, descriptor = map(int, sys.argv[1:4])
    _run_worker(
        RankInfo(rank, tp_size, rank, tp_size),
        rendezvous.file_store(Path(sys.argv[4]), tp_size),
        Channel(socket.socket(fileno=descriptor)),
    )
