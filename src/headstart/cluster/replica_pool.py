"""Dispatches requests to replicas, and keeps those alive. A thread looks after each."""

import atexit
import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headstart.client.dispatch import Letter, OutputCollector, Restart, is_last, post
from headstart.cluster.actors import ActorError, Actors
from headstart.cluster.replica import Failed, Kept, News, Order, Started
from headstart.cluster.router import LoadLease, Router, page_keys
from headstart.engine.engine import EngineOutput
from headstart.engine.outputs import Completion
from headstart.engine.request import Request
from headstart.engine.stats import EngineStats
from headstart.errors import EngineError, HeadstartError, RequestError
from headstart.settings import Settings

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3  # or a request that kills its replica would go on to kill them all
_MAX_FAILED_STARTS = 5  # in a row, of every replica, before it is left to whatever runs the server
_TIMEOUT, _MAX_PAUSE = 30, 30  # seconds: for a silent replica, and between restarts
_NONE_LEFT = "No replica is running. They are being restarted: try again shortly."
_GIVEN_UP = "No replica can be started again, and the log says why. Mend that, and load the model."
_CLOSED = "The engine is closed. Load the model again."


@dataclass(eq=False)
class _InFlight:
    request: Request
    order: Order
    keys: list[int]
    collector: OutputCollector
    index: int
    lease: LoadLease | None = None
    attempts: int = 0
    has_answered: bool = False

    @property
    def may_start_over(self) -> bool:
        return not (self.has_answered and self.request.streams) and self.attempts < _MAX_ATTEMPTS

    def letter(self, outcome: EngineOutput | Restart) -> Letter:
        return self.collector, (self.index, outcome)


class ReplicaPool:
    def __init__(self, actors: Actors, settings: Settings) -> None:
        """Returns once every replica has started."""
        self._actors, self._router = actors, Router(settings.max_batch)
        self._caches_prefixes = settings.caches_prefixes
        # Re-entrant, since the garbage collector may cancel a stream on a thread that holds it.
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._handles: dict[int, Any] = {}  # of those that are starting, too
        self._serving: set[int] = set()
        self._stats: dict[int, EngineStats] = {}
        self._flights: dict[int, _InFlight] = {}
        self._numbers: dict[Request, int] = {}
        self._serials = itertools.count()
        self._preloads: list[Order] = []
        self._failed_starts = [0] * settings.replicas
        self.failure: str | None = None

        atexit.register(self.close)  # after Ray's own, and so before it
        starts = [Future[Started]() for _ in range(settings.replicas)]
        for replica, start in enumerate(starts):
            threading.Thread(
                target=self._look_after,
                args=(replica, start),
                name="headstart-replica",
                daemon=True,
            ).start()
        try:
            started = [start.result() for start in starts]
        except BaseException:
            self.close()
            raise
        self.context, self.sizes = min(each.context for each in started), started[0].sizes
        logger.info("%d replicas are running", len(started))

    def submit(self, requests: Sequence[Request], collector: OutputCollector) -> None:
        flights = [
            self._flight(request, collector, index) for index, request in enumerate(requests)
        ]
        with self._lock:
            self.check()
            for flight in flights:
                self._flights[flight.order.number] = flight
                self._numbers[flight.request] = flight.order.number
            self._send(flights)

    def cancel(self, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests:
                if (number := self._numbers.get(request)) is not None:
                    replica = self._land(self._flights[number])
                    if replica in self._serving and self._is_open:
                        self._handles[replica].cancel.remote([number])

    def check(self) -> None:
        if not self.healthy:
            raise EngineError(self.failure or (_NONE_LEFT if self._is_open else _CLOSED))

    @property
    def healthy(self) -> bool:
        return bool(self._serving) and self._is_open

    @property
    def backlog(self) -> int:
        return len(self._flights)

    def stats(self) -> Mapping[int, EngineStats]:
        return self._stats.copy()

    def set_max_batch(self, requests: int) -> None:
        with self._lock:
            self._router.max_batch = requests
            for replica in self._serving:
                self._handles[replica].set_max_batch.remote(requests)

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            was_open = self._is_open
            self._closed.set()
            self._fail(list(self._flights.values()), _CLOSED)
            if not was_open:
                return
            closing = [self._handles[replica].close.remote() for replica in self._serving]
            handles = list(self._handles.values())
        with suppress(ActorError):
            self._actors.wait_for(closing, timeout=_TIMEOUT)
        for handle in handles:
            self._actors.kill(handle)

    @property
    def _is_open(self) -> bool:
        return not self._closed.is_set() and self._actors.is_connected()

    def _flight(self, request: Request, collector: OutputCollector, index: int) -> _InFlight:
        try:
            recipe = self._actors.pickle(request.recipe)
        except Exception as error:  # whatever a processor's state raises
            raise RequestError(
                f"This request cannot be sent to a replica ({error}). Give logits processors that "
                "can be pickled.",
                "logits_processors",
            ) from None
        keys = page_keys(request.tokens, request.tenant) if self._caches_prefixes else []
        return _InFlight(
            request, Order.of(next(self._serials), request, recipe), keys, collector, index
        )

    def _send(self, flights: list[_InFlight]) -> None:
        """A family shares its prompt's pages, and so stays together."""
        for _, members in itertools.groupby(flights, lambda flight: flight.request.family):
            family = list(members)
            first = family[0]
            replica = self._router.choose(first.keys, len(first.request.tokens))
            for flight in family:
                flight.lease = self._router.assign(replica, flight.keys, len(flight.request.tokens))
                flight.attempts += 1
                flight.request.replica = replica
            self._handles[replica].submit.remote([flight.order for flight in family])
            if first.request.tenant.api_key is None and first.attempts == 1:  # the operator's
                fields = first.order.fields | {"read_ahead": False}  # or it would wait for a lull
                self._preloads.append(
                    first.order._replace(number=-next(self._serials), fields=fields)
                )
                for other in self._serving - {replica}:
                    self._handles[other].submit.remote(self._preloads[-1:])

    def _land(self, flight: _InFlight) -> int:
        """Forgets it, and says where it was."""
        del self._flights[self._numbers.pop(flight.request)]
        assert flight.lease
        flight.lease.ended()
        return flight.lease.replica

    def _fail(self, flights: list[_InFlight], reason: str) -> None:
        for flight in flights:
            self._land(flight)
        post(flight.letter(EngineError(reason)) for flight in flights)

    def _look_after(self, replica: int, first_start: Future[Started]) -> None:
        try:
            first_start.set_result(self._start(replica))
        except Exception as error:
            is_ours = isinstance(error, HeadstartError)
            first_start.set_exception(
                error if is_ours else EngineError(f"A replica could not start: {error}")
            )
            return
        pause = 0.0
        while not self._closed.wait(pause) and self._is_open and not self.failure:
            try:
                if replica not in self._serving:
                    self._start(replica)
                    logger.info("Replica %d is back", replica)
                news, self._stats[replica] = self._actors.collect(self._handles[replica], _TIMEOUT)
                self._deliver(replica, news)
                pause = 0
            except Exception as error:
                if self._is_open:
                    cause = str(error).strip().partition("\n")[0]
                    logger.error("Replica %d is lost, and will be restarted: %s", replica, cause)
                    self._lose(replica)
                    pause = min(_MAX_PAUSE, 2 * pause + 0.1)
        self.close()

    def _start(self, replica: int) -> Started:
        placement = self._actors.place(replica)
        with self._lock:
            if not self._is_open:
                raise EngineError(_CLOSED)
            handle, outcome = self._actors.make(placement)
            self._handles[replica] = handle
        started: Started | HeadstartError = self._actors.await_start(outcome)
        if isinstance(started, HeadstartError):
            raise started
        with self._lock:
            handle.set_max_batch.remote(self._router.max_batch)
            handle.submit.remote(self._preloads)
            self._router.add(replica, started.sizes.num_pages)
            self._serving.add(replica)
            self._failed_starts[replica] = 0
        return started

    def _deliver(self, replica: int, news: list[News]) -> None:
        letters, strays = [], set()
        with self._lock:
            for number, item in news:
                if not (flight := self._flights.get(number)):
                    strays.add(number)
                elif isinstance(item, Kept):
                    assert flight.request.keep
                    flight.request.keep(*item)
                else:
                    outcome = item.restored() if isinstance(item, Failed) else item
                    letters.append(flight.letter(outcome))
                    self._note(flight, outcome)
            post(letters)
            # Their cancellation may have overtaken them. Preloads, below zero, are meant to run.
            if cancelled := [number for number in strays if number >= 0]:
                self._handles[replica].cancel.remote(cancelled)

    def _note(self, flight: _InFlight, outcome: EngineOutput) -> None:
        if isinstance(outcome, Completion):
            assert flight.lease
            flight.lease.started()
            flight.has_answered, flight.request.cached_tokens = True, outcome.cached_tokens
        if is_last(outcome):
            self._land(flight)

    def _lose(self, replica: int) -> None:
        with self._lock:
            self._failed_starts[replica] += replica not in self._serving
            if min(self._failed_starts) >= _MAX_FAILED_STARTS:
                self.failure = _GIVEN_UP
            self._serving.discard(replica)
            self._router.remove(replica)
            self._stats.pop(replica, None)
            if handle := self._handles.pop(replica, None):
                self._actors.kill(handle)
            lost = [
                each
                for each in self._flights.values()
                if each.lease and each.lease.replica == replica
            ]
            again = [each for each in lost if self._serving and each.may_start_over]
            reason = "The replica that ran this request has died. Send the request again."
            self._fail([each for each in lost if each not in again], reason)
            post(each.letter(Restart()) for each in again if each.has_answered)
            self._send(again)
