"""What the client needs of whatever runs its requests."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from headstart.client.collector import OutputCollector
from headstart.engine.request import Request
from headstart.engine.stats import EngineStats


class Dispatcher(Protocol):
    """An `EngineThread` in this process, or a `ReplicaPool`. Any thread may call these."""

    def submit(self, collector: OutputCollector) -> None:
        """Run its requests. Each one's outputs end with a finish reason or an exception."""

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
        """For each engine that is running, by its replica's number."""

    def set_max_batch(self, max_batch: int) -> None: ...

    def close(self) -> None: ...
