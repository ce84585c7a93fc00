"""The ranks, as rank 0 commands them. Models that are split alike share one group."""

import atexit
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from headstart import machine
from headstart.backends.tensor_parallel import rendezvous
from headstart.backends.tensor_parallel.channel import Channel, Message
from headstart.backends.tensor_parallel.collective import Collective
from headstart.backends.tensor_parallel.rank import Rank
from headstart.backends.tensor_parallel.worker import GOODBYE, follow_under_torchrun
from headstart.errors import EngineError

logger = logging.getLogger(__name__)

# For a rank that is stuck. One that has died is noticed at once, by its channel.
_TIMEOUT = 120  # seconds
_SLOW_VERBS = "load", "warm_up", "numerics"

_groups: dict[tuple[int, bool], "Group"] = {}
_joining = threading.Lock()


def join(ranks: int, *, on_gpus: bool) -> tuple["Group", int]:
    """A group, and a new model's number in it."""
    with _joining:
        group = _groups.get((ranks, on_gpus))
        if group is None or (number := group.enrol()) is None:
            group = _groups[ranks, on_gpus] = Group(ranks, on_gpus)
            number = 0
        return group, number


class Group:
    def __init__(self, ranks: int, on_gpus: bool) -> None:
        # One command at a time, or ranks could enter two models' collectives in either order.
        self._commanding, self._ending = threading.Lock(), threading.Lock()
        self._numbers, self._leaving = itertools.count(1), deque[int]()
        self._watchers: dict[int, Callable[[str], None] | None] = {0: None}  # for each model
        self._cleanup, self._end_reason = ExitStack(), ""
        self._collective: Collective | None = None
        self._deadline = math.inf

        self._launch = launch = machine.torchrun()
        if launch and launch.rank:
            follow_under_torchrun(launch)
        place, store, self._channels = (
            rendezvous.await_torchruns(launch)
            if launch
            else rendezvous.start_children(ranks, self._cleanup)
        )
        self._replies = [SimpleQueue[Message | None]() for _ in self._channels]
        for rank, channel in enumerate(self._channels, 1):
            threading.Thread(
                target=self._listen, args=(rank, channel), name="headstart-rank", daemon=True
            ).start()
        try:
            self._gather()  # so that a rank which cannot start is not waited for below
            for channel in self._channels:
                channel.send(Message(on_gpus))
            self._collective = Collective(store, place, on_gpus=on_gpus)
        except BaseException:
            self._end("The ranks could not start.")
            raise
        self.own = Rank(place, self._collective.all_reduce)
        threading.Thread(target=self._keep_time, name="headstart-ranks", daemon=True).start()
        if launch:
            atexit.register(self._say_goodbye)

    def enrol(self) -> int | None:
        """None if the group has ended."""
        with self._commanding:
            if self._end_reason and self._launch:
                raise EngineError(f"{self._end_reason} Only torchrun can start them again.")
            if self._end_reason:
                return None
            self._watchers[number := next(self._numbers)] = None
            return number

    def watch(self, number: int, on_failure: Callable[[str], None]) -> None:
        self._watchers[number] = on_failure
        if self._end_reason:
            on_failure(self._end_reason)

    def leave(self, number: int) -> None:
        """Never waits, since a finalizer may run on a thread that is in mid-command."""
        self._leaving.append(number)
        if self._commanding.acquire(blocking=False):
            try:
                self._unload_leavers()
            finally:
                self._commanding.release()

    def ask(self, commands: Sequence[Message]) -> list[Message]:
        """A command for each rank, and each one's reply."""
        with self._commanding:
            self._unload_leavers()
            return self._ask(commands)

    def _ask(self, commands: Sequence[Message]) -> list[Message]:
        if self._end_reason:
            raise EngineError(self._end_reason)
        is_slow = commands[0].words[0] in _SLOW_VERBS
        self._deadline = math.inf if is_slow else time.monotonic() + _TIMEOUT
        try:
            for channel, command in zip(self._channels, commands[1:], strict=True):
                channel.send(command)
            return [self.own.obey(commands[0]), *self._gather()]
        except BaseException as error:  # the others may be waiting in a collective
            if isinstance(error, OSError | RuntimeError):
                time.sleep(0.1)  # if a rank has died, its listener has the better reason
            if not self._end_reason and isinstance(error, Exception):
                logger.exception("A command to the ranks failed")
            self._end("A rank has failed, and the log says why.")
            if isinstance(error, OSError | RuntimeError):
                raise EngineError(self._end_reason) from error
            raise
        finally:
            self._deadline = math.inf

    def _unload_leavers(self) -> None:
        while self._leaving:
            del self._watchers[number := self._leaving.popleft()]
            self.own.shares.pop(number, None)
            if self._watchers or self._launch:
                with suppress(EngineError):
                    self._ask([Message(["unload", number])] * (len(self._channels) + 1))
            else:
                self._end("The ranks are closed.")

    def _gather(self) -> list[Message]:
        replies = [queue.get() for queue in self._replies]
        if None in replies:
            raise EngineError(self._end_reason)
        return [reply for reply in replies if reply]

    def _listen(self, rank: int, channel: Channel) -> None:
        with suppress(OSError):
            while True:
                self._replies[rank - 1].put(channel.receive())
        self._end(f"Rank {rank} has ended or cannot be reached.")
        channel.close()

    def _keep_time(self) -> None:
        while not self._end_reason:
            time.sleep(1)
            if time.monotonic() > self._deadline:
                self._end(f"A rank has not answered for {_TIMEOUT} seconds.")

    def _say_goodbye(self) -> None:
        with self._commanding, suppress(OSError):
            self._end_reason = self._end_reason or "The ranks are closed."
            for channel in self._channels:
                channel.send(GOODBYE)

    def _end(self, reason: str) -> None:
        with self._ending:
            if self._end_reason:
                return
            self._end_reason = reason
        for on_failure in filter(None, list(self._watchers.values())):
            on_failure(reason)
        for channel, replies in zip(self._channels, self._replies, strict=True):
            channel.shut()
            replies.put(None)
        if self._collective:
            self._collective.abandon()
        self._cleanup.close()
