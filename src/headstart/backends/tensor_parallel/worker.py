"""The life of every rank but the first."""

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

GOODBYE = Message("goodbye")


def follow_under_torchrun(place: RankInfo) -> NoReturn:
    store, channel = rendezvous.join_rank_0(place)
    # torchrun signals every rank, but rank 0 still needs this one to finish its requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _follow(place, store, channel)


def _follow(place: RankInfo, store: Any, channel: Channel) -> NoReturn:
    commands: SimpleQueue[Message] = SimpleQueue()

    def listen() -> None:
        with suppress(OSError):
            while (command := channel.receive()).words != GOODBYE.words:
                commands.put(command)
            os._exit(0)
        os._exit(1)  # the main thread may be inside a collective, where nothing else reaches it

    threading.Thread(target=listen, daemon=True).start()
    try:
        channel.send(Message())
        collective = Collective(store, place, on_gpus=commands.get().words)
        rank = Rank(place, collective.all_reduce)
        while True:
            channel.send(rank.obey(commands.get()))
    except Exception:
        # If the fault is another rank's, the channel is about to close, and end this quietly.
        time.sleep(0.5)
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    number, ranks, descriptor = map(int, sys.argv[1:4])
    _follow(
        RankInfo(number, ranks, number, ranks),
        rendezvous.file_store(Path(sys.argv[4]), ranks),
        Channel(socket.socket(fileno=descriptor)),
    )
