"""How requests get to an engine, and their news back to whoever waits for it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from headstart.engine.engine import EngineOutput
from headstart.engine.outputs import Completion
from headstart.engine.request import Request
from headstart.engine.stats import EngineStats


class Restart:
    """A request that does not stream has started over, so its pieces until now are void."""


# A request's index among those submitted with it, and its news.
Delivery = tuple[int, EngineOutput | Restart]


class OutputCollector(NamedTuple):
    put: Callable[[Delivery], None]
    loop: asyncio.AbstractEventLoop | None = None  # the loop on which `put` must be called


Letter = tuple[OutputCollector, Delivery]


class Dispatcher(Protocol):
    """An engine on its thread, or many of them elsewhere. Any thread may call these."""

    def submit(self, requests: Sequence[Request], collector: OutputCollector) -> None:
        """Each request's deliveries end with a finish reason or an exception."""

    def cancel(self, requests: Sequence[Request]) -> None:
        """Requests that have ended are ignored."""

    def check(self) -> None:
        """Raise unless a request from this thread would be served."""

    @property
    def healthy(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """Why it will never be healthy again, unless it was simply closed."""

    def stats(self) -> Mapping[int, EngineStats]:
        """For each engine that is running."""

    @property
    def backlog(self) -> int:
        """About how many requests are running or waiting."""

    def set_max_batch(self, requests: int) -> None: ...

    def close(self) -> None: ...


def is_last(outcome: EngineOutput | Restart) -> bool:
    if isinstance(outcome, Completion):
        return outcome.finish_reason is not None
    return isinstance(outcome, Exception)


def post(letters: Iterable[Letter]) -> None:
    by_loop = defaultdict(list)
    for letter in letters:
        by_loop[letter[0].loop].append(letter)
    for loop, bundle in by_loop.items():
        if loop is None:
            _put(bundle)
        else:  # one wake-up a step, however many streams there are
            with suppress(RuntimeError):  # the loop has closed, and its readers with it
                loop.call_soon_threadsafe(_put, bundle)


def _put(letters: list[Letter]) -> None:
    for collector, delivery in letters:
        collector.put(delivery)
