"""The threads on which requests from an event loop are tokenized and checked.

A request waits there while its grammar compiles or its text is scored. It gives up its turn
meanwhile, so that no other request waits behind it, and it stops waiting when its caller has gone.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from headstart import machine
from headstart.errors import Fault, RequestError

Result = TypeVar("Result")

MAX_WAITING = 256

_wait = ContextVar[Callable[[Future[Any], str], None] | None]("wait", default=None)
_caller_gone = ContextVar[Future[None] | None]("caller_gone", default=None)


def wait_for(work: Future[Result], what: str) -> Result:
    """On any other thread than these, this simply blocks. `what` is for a refusal to name."""
    if (wait := _wait.get()) and not work.done():
        wait(work, what)
    return work.result()


def stop_if_cancelled() -> None:
    """For long work on these threads to call now and then."""
    if (caller_gone := _caller_gone.get()) and caller_gone.done():
        raise futures.CancelledError


class OneAtATime:
    """A lock for slow work, which could otherwise take every turn. It waits with `wait_for`."""

    def __init__(self) -> None:
        self._queue: list[Future[None]] = []  # the first holds the lock
        self._changing = threading.Lock()

    @contextmanager
    def held(self, what: str) -> Iterator[None]:
        granted = Future[None]()
        with self._changing:
            self._queue.append(granted)
            self._grant()
        try:
            wait_for(granted, what)
            yield
        finally:
            with self._changing:
                self._queue.remove(granted)
                self._grant()

    def _grant(self) -> None:
        if self._queue and not self._queue[0].done():
            self._queue[0].set_result(None)


class PrepareThreads:
    """A few run at a time. The others are there for the requests that wait."""

    def __init__(self) -> None:
        num_running = min(32, machine.usable_cores() + 4)  # as in asyncio's own pool
        self._turns = threading.Semaphore(num_running)
        self._waiting_places = threading.Semaphore(MAX_WAITING)
        self._threads = ThreadPoolExecutor(num_running + MAX_WAITING, "headstart-prepare")

    async def run(self, make: Callable[[], Result], *, may_refuse: bool) -> Result:
        """If it `may_refuse`, a request fails as BUSY when MAX_WAITING already wait."""
        caller_gone = Future[None]()

        def in_turn() -> Result:
            _wait.set(partial(self._wait, caller_gone, may_refuse))
            _caller_gone.set(caller_gone)
            with self._turns:
                stop_if_cancelled()
                return make()

        try:
            return await asyncio.wrap_future(self._threads.submit(copy_context().run, in_turn))
        finally:
            caller_gone.set_result(None)

    def _wait(
        self, caller_gone: Future[Any], may_refuse: bool, work: Future[Any], what: str
    ) -> None:
        has_place = self._waiting_places.acquire(blocking=False)
        if not has_place and may_refuse:
            raise RequestError(
                f"{MAX_WAITING} requests are already waiting for {what}, which is the limit. "
                "Try again later.",
                fault=Fault.BUSY,
            )
        self._turns.release()
        futures.wait((work, caller_gone), return_when=futures.FIRST_COMPLETED)
        if has_place:
            self._waiting_places.release()
        self._turns.acquire()
        stop_if_cancelled()
