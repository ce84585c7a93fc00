"""Runs the engine on a thread of its own. Only that thread ever touches the scheduler."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from headstart.engine.completion import Completion
from headstart.engine.engine import Engine, Outcome
from headstart.engine.request import Request
from headstart.errors import EngineError, RequestError

logger = logging.getLogger(__name__)

Delivery = tuple[int, Outcome]  # a request's index among those submitted with it, and its news


class Mailbox(NamedTuple):
    put: Callable[[Delivery], None]
    loop: asyncio.AbstractEventLoop | None = None  # the loop on which `put` must be called


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None: stop
        self._addresses: dict[Request, tuple[Mailbox, int]] = {}
        self._accepting = threading.Lock()  # no command slips in behind the last one
        self.end_reason: str | None = None
        self._thread = threading.Thread(target=self._run, name="headstart-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        """Each request's deliveries end with a finish reason or an exception."""
        with self._accepting:
            self.check()
            self._commands.put(partial(self._add, requests, mailbox))

    def check(self) -> None:
        """Raise unless a request from this thread would be served."""
        if self.end_reason:
            raise EngineError(self.end_reason)
        if threading.current_thread() is self._thread:
            raise EngineError("A logits processor cannot call its own model: load a second one.")

    @property
    def backlog(self) -> int:
        """About how many requests are running or waiting."""
        return len(self._addresses) + self._commands.qsize()

    def set_max_batch(self, requests: int) -> None:
        self._commands.put(lambda: setattr(self._engine.scheduler, "max_batch", requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """Takes effect before the next step. Requests that have ended are ignored."""
        self._commands.put(partial(self._drop, requests))

    def close(self) -> None:
        self._commands.put(None)
        # A finalizer can run anywhere, even on this thread or on one that it has to wait for.
        if not threading.current_thread().name.startswith("headstart-"):
            self._thread.join()

    def _run(self) -> None:
        reason = "The engine is closed. Load the model again."
        try:
            while self._obey_commands():
                self._deliver(self._engine.step())
        except Exception:
            logger.exception("The engine failed")
            reason = "The engine failed, and the log says why. Load the model again."
        with self._accepting:
            self.end_reason = reason
        while not self._commands.empty():
            if command := self._commands.get():
                command()
        self._deliver([(request, EngineError(reason)) for request in self._addresses])
        self._engine.close()
        del self._engine  # frees the weights, whoever still holds this object

    def _obey_commands(self) -> bool:
        """Returns True once there is a step to take, or False when told to stop."""
        while not self._addresses or not self._commands.empty():
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _add(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        for index, request in enumerate(requests):
            self._addresses[request] = mailbox, index
            try:
                self._engine.scheduler.add(request)
            except RequestError as error:
                self._deliver([(request, error)])

    def _drop(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if self._addresses.pop(request, None):
                self._engine.scheduler.remove(request)

    def _deliver(self, outcomes: Iterable[tuple[Request, Outcome]]) -> None:
        by_loop = defaultdict(list)
        for request, outcome in outcomes:
            mailbox, index = self._addresses[request]
            by_loop[mailbox.loop].append((mailbox, (index, outcome)))
            if is_last(outcome):
                del self._addresses[request]
        for loop, letters in by_loop.items():
            if loop is None:
                _post(letters)
            else:  # one wake-up a step, however many streams there are
                with suppress(RuntimeError):  # the loop has closed, and its readers with it
                    loop.call_soon_threadsafe(_post, letters)


def is_last(outcome: Outcome) -> bool:
    if isinstance(outcome, Completion):
        return outcome.finish_reason is not None
    return isinstance(outcome, Exception)


def _post(letters: list[tuple[Mailbox, Delivery]]) -> None:
    for mailbox, delivery in letters:
        mailbox.put(delivery)
