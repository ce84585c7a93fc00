"""What runs in each actor: one engine, which takes orders and is asked for their news."""

import logging
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from headstart import machine
from headstart.checkpoint.base import Source
from headstart.client.dispatch import Delivery, OutputCollector, Restart, is_last
from headstart.client.engine_client import EngineClient, Sizes
from headstart.deployment.opening import open_deployment
from headstart.engine.engine import EngineOutput
from headstart.engine.request import Request
from headstart.engine.stats import EngineStats
from headstart.errors import EngineError, HeadstartError, RequestError
from headstart.settings import Given, Settings

_COPIED = "family", "reports_progress", "read_ahead", "pin_seconds"
_MAX_SILENCE = 1.0  # seconds


class Order(NamedTuple):
    number: int
    recipe: bytes
    has_keep: bool
    fields: dict[str, Any]

    @classmethod
    def of(cls, number: int, request: Request, recipe: bytes) -> "Order":
        fields = {name: getattr(request, name) for name in _COPIED}
        return cls(number, recipe, request.keep is not None, fields)


class Kept(NamedTuple):
    """The arguments of a request's `keep`."""

    position: int
    value: Any


class Failed(NamedTuple):
    """An error, with what pickling would drop: its cause and its traceback, as text."""

    error: Exception
    details: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        behind = error.__cause__ if isinstance(error, HeadstartError) else error
        return cls(error, "".join(traceback.format_exception(behind)) if behind else "")

    def restored(self) -> Exception:
        if self.details:
            self.error.__cause__ = EngineError(f"On a replica:\n{self.details.rstrip()}")
        return self.error


class Share(NamedTuple):
    """A node's cores and memory are divided evenly among its replicas."""

    replicas: int
    node_cores: int = sys.maxsize  # that Ray was given there, which may be fewer than it has


class Started(NamedTuple):
    context: int
    sizes: Sizes


News = tuple[int, EngineOutput | Kept | Failed]


class Replica:
    """Ray calls these on several threads, in no certain order."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._submitting = threading.Lock()
        self._outbox: SimpleQueue[News] = SimpleQueue()

    def start(
        self, model: Source | str, settings: Settings, share: Share, reserved_bytes: int
    ) -> Started | HeadstartError:
        """`model` is a checkpoint, or else a deployment that has to be unpacked.

        Other models hold `taken` bytes for each replica on this node.
        """
        logging.basicConfig(format="%(message)s")
        logging.getLogger("headstart").setLevel(logging.INFO)
        sys.setswitchinterval(0.0002)  # the engine needs the GIL between steps
        memory = machine.usable_memory()
        reserved_bytes += memory - memory // share.replicas
        cores = max(1, min(machine.usable_cores(), share.node_cores) // share.replicas)
        if settings.backend != "xla":
            settings = settings.over({"threads": Given(cores, "a replica's share of the cores")})
        try:
            if isinstance(model, Source):
                self._client = EngineClient.in_this_process(model, settings, reserved_bytes)
            else:
                with open_deployment(model, djl_variables=True) as deployment:
                    self._client = EngineClient.in_this_process(
                        deployment.source, settings, reserved_bytes
                    )
        except HeadstartError as error:
            return error
        return Started(self._client.renderer.context, self._client.sizes)

    def submit(self, orders: list[Order]) -> None:
        numbers, requests = [], []
        for order in orders:
            try:
                requests.append(self._cook(order))
                numbers.append(order.number)
            except Exception as error:  # whatever importing the caller's own code raises
                problem = f"A replica cannot run this request ({type(error).__name__}: {error})."
                refusal = RequestError(f"{problem} Install its logits processors on every node.")
                self._outbox.put((order.number, refusal))
        with self._submitting:
            self._requests.update(zip(numbers, requests, strict=True))
            self._client.dispatcher.submit(requests, OutputCollector(partial(self._post, numbers)))

    def cancel(self, numbers: list[int]) -> None:
        with self._submitting:
            requests = (self._requests.pop(number, None) for number in numbers)
            self._client.dispatcher.cancel([request for request in requests if request])

    def collect(self) -> tuple[list[News], EngineStats]:
        """Raises once the engine has failed, and gives none of the errors that that caused."""
        news = []
        with suppress(Empty):
            news.append(self._outbox.get(timeout=_MAX_SILENCE))
            news += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
        self._client.dispatcher.check()
        return news, self._client.dispatcher.stats()[0]

    def set_max_batch(self, requests: int) -> None:
        self._client.set_max_batch(requests)

    def close(self) -> None:
        """Sees to it that what was computed reaches the disk."""
        self._client.close()

    def _cook(self, order: Order) -> Request:
        def keep(position: int, value: Any) -> None:
            self._outbox.put((order.number, Kept(position, value)))

        recipe = pickle.loads(order.recipe)
        request: Request = recipe(
            self._client.input_processor, **{"keep": keep} if order.has_keep else {}
        )
        for name, value in order.fields.items():
            setattr(request, name, value)
        return request

    def _post(self, numbers: list[int], delivery: Delivery) -> None:
        index, outcome = delivery
        assert not isinstance(outcome, Restart), "only a fleet starts a request over"
        if is_last(outcome):
            self._requests.pop(numbers[index], None)
        news = Failed.of(outcome) if isinstance(outcome, Exception) else outcome
        self._outbox.put((numbers[index], news))
