"""Runs the engine on a thread of its own. Only that thread ever touches the scheduler."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from headstart.engine.dispatch import Mailbox, is_last, post
from headstart.engine.engine import Engine, Outcome
from headstart.engine.request import Request
from headstart.engine.tally import Tally
from headstart.errors import EngineError, RequestError

logger = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None: stop
        self._addresses: dict[Request, tuple[Mailbox, int]] = {}
        self._accepting = threading.Lock()  # no command slips in behind the last one
        self.end_reason: str | None = None
        self.failure: str | None = None
        engine.backend.watch(self._fail)
        self._thread = threading.Thread(target=self._run, name="headstart-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        with self._accepting:
            self.check()
            self._commands.put(partial(self._add, requests, mailbox))

    def check(self) -> None:
        if self.end_reason:
            raise EngineError(self.end_reason)
        if threading.current_thread() is self._thread:
            raise EngineError("A logits processor cannot call its own model: load a second one.")

    @property
    def healthy(self) -> bool:
        return self.end_reason is None

    @property
    def backlog(self) -> int:
        return len(self._addresses) + self._commands.qsize()

    def tallies(self) -> Mapping[int, Tally]:
        engine = getattr(self, "_engine", None)
        return {0: engine.tally()} if engine else {}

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

    def _fail(self, reason: str) -> None:
        logger.error("%s", reason)
        self.failure, self.end_reason = reason, f"{reason} Load the model again."
        self._commands.put(None)

    def _run(self) -> None:
        try:
            while self._obey_commands():
                self._deliver(self._engine.step())
        except BaseException:  # as a panic in a Rust library is
            if not self.end_reason:
                logger.exception("The engine failed")
                self.failure = "The engine failed, and the log says why."
        with self._accepting:
            reason = f"{self.failure or 'The engine is closed.'} Load the model again."
            self.end_reason = reason
        while not self._commands.empty():
            if command := self._commands.get():
                with suppress(Exception):  # a cancellation may export pages from a broken backend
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
        letters = []
        for request, outcome in outcomes:
            mailbox, index = self._addresses[request]
            letters.append((mailbox, (index, outcome)))
            if is_last(outcome):
                del self._addresses[request]
        post(letters)
