"""One HTTP request, as the log and the metrics see it. Never its key, its query or its text."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headstart.engine.completion import Completion, Timings
from headstart.engine.dispatch import Delivery, Restart
from headstart.engine.request import Request
from headstart.engine.runner import Put, watcher
from headstart.server import paths
from headstart.server.metrics import Metrics

logger = logging.getLogger("headstart.requests")

_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_LEFT = 499  # nginx's status for a client that left before any reply


class Visit:
    def __init__(self, scope: Scope, metrics: Metrics) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        self.id = given if _SAFE_ID.fullmatch(given) else str(uuid.uuid4())
        self.status, self.model = _LEFT, ""  # a route names the model
        self.timings: Timings | None = None  # of the answer that ended last
        self._scope, self._metrics, self._start = scope, metrics, time.perf_counter()
        self._tokens = dict.fromkeys(("prompt_tokens", "cached_tokens", "completion_tokens"), 0)
        self._first_token: float | None = None
        self._outcome, self._families = "", set[int]()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @property
    def has_replied(self) -> bool:
        return self.status != _LEFT

    @contextmanager
    def watch(self, requests: Sequence[Request], put: Put) -> Iterator[Put]:
        if all(request.read_ahead for request in requests):  # its wait is no one's first token
            yield put
            return
        metrics, model = self._metrics, self.model
        between = metrics.histogram(model, "inter_token_latency_seconds")
        generated = metrics.counter(model, "generation_tokens")
        counts, latest = [0] * len(requests), dict[int, float]()
        running = set(range(len(requests)))

        def note(delivery: Delivery) -> None:
            put(delivery)
            (index, piece), now = delivery, self.seconds
            if index not in running:
                return
            if isinstance(piece, Exception):
                running.remove(index)
                self._outcome = "error"
                metrics.ended(model, "error")
            elif isinstance(piece, Restart):
                counts[index] = 0
            elif isinstance(piece, Completion):
                if index in latest:
                    between.observe(now - latest[index])
                else:
                    self._begin(requests[index], piece, now)
                latest[index] = now
                counts[index] += len(piece.token_ids)
                generated.inc(len(piece.token_ids))
                if piece.finish_reason:
                    running.remove(index)
                    self.timings, self._outcome = (
                        piece.timings,
                        self._outcome or piece.finish_reason,
                    )
                    metrics.last_token(model, piece, counts[index], now)

        try:
            yield note
        finally:
            self._tokens["completion_tokens"] += sum(counts)
            metrics.histogram(model, "request_max_num_generation_tokens").observe(
                max(counts, default=0)
            )
            if running:
                self._outcome = "error" if self._outcome == "error" else "abort"
                metrics.ended(model, "abort", len(running))
                running.clear()

    def log(self) -> None:
        scope = self._scope
        fields: dict[str, object] = {
            "id": self.id,
            "client": (scope.get("client") or ("",))[0],
            "method": scope["method"],
            "path": scope["raw_path"][:200].decode("latin-1"),
            "status": self.status,
            "total_ms": round(1e3 * self.seconds, 1),
        }
        if self._outcome:
            fields |= {"model": self.model, "outcome": self._outcome, **self._tokens}
        phases = {
            "first_token": self._first_token,
            **(asdict(self.timings) if self.timings else {}),
        }
        fields |= {
            f"{name}_ms": round(1e3 * each, 1) for name, each in phases.items() if each is not None
        }
        logger.info(" ".join(f"{name}=%({name})s" for name in fields), fields)

    def _begin(self, request: Request, piece: Completion, now: float) -> None:
        self._metrics.first_token(self.model, piece, now)
        self._first_token = self._first_token or now
        if request.family not in self._families:  # which shares one prompt
            self._families.add(request.family)
            self._tokens["prompt_tokens"] += piece.prompt_tokens
            self._tokens["cached_tokens"] += piece.cached_tokens


Recorder = Callable[[Scope, Visit], None]


def observed(app: ASGIApp, metrics: Metrics, record: Recorder | None) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = Visit(scope, metrics)
        watcher.set(visit.watch)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            path = scope["path"]
            if visit.status >= 400 or not (
                paths.is_probe(path) or paths.is_playground(path) or path == "/metrics"
            ):
                visit.log()
                metrics.responses.labels(visit.status).inc()
            if record:
                record(scope, visit)

    return observe
