"""Rank 0's handle on the workers: starts them, sends them commands and notices when one fails."""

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
from headstart.backends.tensor_parallel.worker import SHUTDOWN, run_torchrun_worker
from headstart.errors import EngineError

logger = logging.getLogger(__name__)

# For a rank that is stuck. One that has died is noticed at once, by its channel.
_TIMEOUT = 120  # seconds
_SLOW_METHODS = "load", "warm_up", "numerics"

_groups: dict[tuple[int, bool], "Group"] = {}
_join_lock = threading.Lock()


def join(tp_size: int, *, on_gpus: bool) -> tuple["Group", int]:
    """A group, and a new model's id in it. Models with the same tp_size and device share one."""
    with _join_lock:
        group = _groups.get((tp_size, on_gpus))
        if group is None or (model_id := group.register()) is None:
            group = _groups[tp_size, on_gpus] = Group(tp_size, on_gpus)
            model_id = 0
        return group, model_id


class Group:
    """All the ranks of one or more models. If any rank fails, the whole group ends."""

    def __init__(self, tp_size: int, on_gpus: bool) -> None:
        # One command at a time, or ranks could enter two models' collectives in either order.
        self._command_lock, self._end_lock = threading.Lock(), threading.Lock()
        self._model_ids, self._released = itertools.count(1), deque[int]()
        self._watchers: dict[int, Callable[[str], None] | None] = {0: None}  # for each model
        self._cleanup, self._end_reason = ExitStack(), ""
        self._collective: Collective | None = None
        self._deadline = math.inf

        self._launch = launch = machine.torchrun()
        if launch and launch.rank:
            run_torchrun_worker(launch)
        rank_info, store, self._channels = (
            rendezvous.accept_torchrun_workers(launch)
            if launch
            else rendezvous.spawn_workers(tp_size, self._cleanup)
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
            self._collective = Collective(store, rank_info, on_gpus=on_gpus)
        except BaseException:
            self._end("The ranks could not start.")
            raise
        self.local = Rank(rank_info, self._collective.all_reduce)
        threading.Thread(target=self._watchdog, name="headstart-ranks", daemon=True).start()
        if launch:
            atexit.register(self._shut_down_workers)

    def register(self) -> int | None:
        """A new model's id, or None if the group has ended."""
        with self._command_lock:
            if self._end_reason and self._launch:
                raise EngineError(f"{self._end_reason} Only torchrun can start them again.")
            if self._end_reason:
                return None
            self._watchers[model_id := next(self._model_ids)] = None
            return model_id

    def watch(self, model_id: int, on_failure: Callable[[str], None]) -> None:
        self._watchers[model_id] = on_failure
        if self._end_reason:
            on_failure(self._end_reason)

    def release(self, model_id: int) -> None:
        """Unload a model. Never blocks, since a finalizer may run in the middle of a command."""
        self._released.append(model_id)
        if self._command_lock.acquire(blocking=False):
            try:
                self._unload_released()
            finally:
                self._command_lock.release()

    def call(self, commands: Sequence[Message]) -> list[Message]:
        """Send each rank its command, and return their replies."""
        with self._command_lock:
            self._unload_released()
            return self._call(commands)

    def _call(self, commands: Sequence[Message]) -> list[Message]:
        if self._end_reason:
            raise EngineError(self._end_reason)
        is_slow = commands[0].payload[0] in _SLOW_METHODS
        self._deadline = math.inf if is_slow else time.monotonic() + _TIMEOUT
        try:
            for channel, command in zip(self._channels, commands[1:], strict=True):
                channel.send(command)
            return [self.local.execute(commands[0]), *self._gather()]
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

    def _unload_released(self) -> None:
        while self._released:
            del self._watchers[model_id := self._released.popleft()]
            self.local.backends.pop(model_id, None)
            if self._watchers or self._launch:
                with suppress(EngineError):
                    self._call([Message(["unload", model_id])] * (len(self._channels) + 1))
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

    def _watchdog(self) -> None:
        while not self._end_reason:
            time.sleep(1)
            if time.monotonic() > self._deadline:
                self._end(f"A rank has not answered for {_TIMEOUT} seconds.")

    def _shut_down_workers(self) -> None:
        with self._command_lock, suppress(OSError):
            self._end_reason = self._end_reason or "The ranks are closed."
            for channel in self._channels:
                channel.send(SHUTDOWN)

    def _end(self, reason: str) -> None:
        with self._end_lock:
            if self._end_reason:
                return
            self._end_reason = reason
        for on_failure in filter(None, list(self._watchers.values())):
            on_failure(reason)
        for channel, replies in zip(self._channels, self._replies, strict=True):
            channel.shut()
            replies.put(None)
        if self._collective:
            self._collective.abort()
        self._cleanup.close()
