"""A loaded model, as callers on other threads and event loops use it."""

import asyncio
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, closing, contextmanager, nullcontext
from contextvars import ContextVar
from queue import SimpleQueue
from typing import NamedTuple, Self, TypeVar

from headstart.checkpoint.base import Source
from headstart.client.dispatch import Delivery, Dispatcher, OutputCollector, Restart, is_last
from headstart.client.engine_thread import EngineThread
from headstart.engine.outputs import Completion, Progress, join
from headstart.engine.request import Request
from headstart.loader.assembly import make_engine
from headstart.loader.loading import load
from headstart.processing.input_processor import InputProcessor
from headstart.settings import Settings

Piece = tuple[int, Completion]  # with its request's index
Update = tuple[int, Completion | Progress]
OnProgress = Callable[[Progress], object] | None
Prepared = TypeVar("Prepared")

# Set by the server for each visit. It gets some requests and their mailbox's `put`, and gives the
# one to use while they run. So it sees each delivery when that arrives, however slow the reader.
Put = Callable[[Delivery], None]
Watcher = Callable[[Sequence[Request], Put], AbstractContextManager[Put]]
watcher = ContextVar[Watcher | None]("watcher", default=None)
# Set by a server that has several API keys, so that it can share the queue among them.
caller = ContextVar[str | None]("caller", default=None)


class Sizes(NamedTuple):
    weight_bytes: int
    reserved_bytes: int  # with the K/V pool
    num_pages: int


class EngineClient:
    """Closing a generator of pieces cancels its requests, and so does an error in one of them.

    Unless it `streams`, a request gives all its pieces at its end, and can outlive a replica.

    It closes by itself once nothing refers to it, and every unfinished request does.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        dispatcher: Dispatcher,
        settings: Settings,
        sizes: Sizes,
    ) -> None:
        self.input_processor, self.renderer, self.dispatcher = (
            input_processor,
            input_processor.renderer,
            dispatcher,
        )
        self.max_batch, self._replicas = settings.max_batch, settings.replicas
        self.prefix_cache, self.sizes = settings.caches_prefixes, sizes
        self._preparing = 0
        self.unfinished = Counter[str | None]()  # requests from event loops, by `caller`
        # Also runs at exit, which must not find an engine's thread inside a native call.
        self.close = weakref.finalize(self, dispatcher.close)

    @classmethod
    def in_this_process(cls, source: Source, settings: Settings, reserved_bytes: int = 0) -> Self:
        _, input_processor, backend = load(source, settings, reserved_bytes)
        sizes = Sizes(backend.weight_bytes, backend.reserved_bytes, backend.num_pages)
        engine = make_engine(backend, settings, input_processor.renderer.tokenizer.spell)
        return cls(input_processor, EngineThread(engine), settings, sizes)

    @property
    def healthy(self) -> bool:
        return self.dispatcher.healthy

    @property
    def queued(self) -> int:
        """About how many requests the batches have no room for."""
        return max(0, self._preparing + self.dispatcher.backlog - self._replicas * self.max_batch)

    def set_max_batch(self, requests: int) -> None:
        self.max_batch = requests
        self.dispatcher.set_max_batch(requests)

    def pieces(
        self, requests: Sequence[Request], on_progress: OnProgress = None, *, streams: bool = True
    ) -> Generator[Piece, None, None]:
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        collector = OutputCollector(inbox.put)
        submission = _Submission(self.dispatcher, requests, collector, bool(on_progress), streams)
        with submission:
            while submission.unfinished:
                for update in submission.open(inbox.get()):
                    if piece := _as_piece(update, on_progress):
                        yield piece

    async def updates_async(
        self, requests: Sequence[Request], *, with_progress: bool, streams: bool = True
    ) -> AsyncGenerator[Update]:
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        watch, loop = watcher.get(), asyncio.get_running_loop()
        with (
            self._counted(len(requests)),
            watch(requests, inbox.put_nowait) if watch else nullcontext(inbox.put_nowait) as put,
            _Submission(
                self.dispatcher, requests, OutputCollector(put, loop), with_progress, streams
            ) as submission,
        ):
            while submission.unfinished:
                for update in submission.open(await inbox.get()):
                    yield update

    async def pieces_async(
        self, requests: Sequence[Request], on_progress: OnProgress = None, *, streams: bool = True
    ) -> AsyncGenerator[Piece]:
        updates = self.updates_async(requests, with_progress=bool(on_progress), streams=streams)
        async with aclosing(updates):
            async for update in updates:
                if piece := _as_piece(update, on_progress):
                    yield piece

    def complete(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> list[Completion]:
        with closing(self.pieces(requests, on_progress, streams=False)) as pieces:
            return _joined(list(pieces), len(requests))

    async def complete_async(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> list[Completion]:
        async with aclosing(self.pieces_async(requests, on_progress, streams=False)) as pieces:
            return _joined([piece async for piece in pieces], len(requests))

    async def prepare(self, make: Callable[[], Prepared]) -> Prepared:
        """Tokenize and compile off the event loop. Raises while a reply can still say why."""
        self.dispatcher.check()
        self._preparing += 1
        try:
            with self._counted(1):
                return await asyncio.to_thread(make)
        finally:
            self._preparing -= 1

    @contextmanager
    def _counted(self, requests: int) -> Iterator[None]:
        key = caller.get()
        self.unfinished[key] += requests
        try:
            yield
        finally:
            self.unfinished[key] -= requests


class _Submission:
    def __init__(
        self,
        dispatcher: Dispatcher,
        requests: Sequence[Request],
        collector: OutputCollector,
        progress: bool,
        streams: bool,
    ) -> None:
        self._dispatcher, self._requests, self.unfinished = dispatcher, requests, len(requests)
        self._held: dict[int, list[Update]] = {}
        for request in requests:
            request.reports_progress, request.streams = progress, streams
        dispatcher.submit(requests, collector)

    def open(self, delivery: Delivery) -> list[Update]:
        index, outcome = delivery
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, Restart):
            self._held.pop(index, None)
            return []
        self.unfinished -= is_last(outcome)
        if isinstance(outcome, Progress) or self._requests[index].streams:
            return [(index, outcome)]
        self._held.setdefault(index, []).append((index, outcome))
        return self._held.pop(index) if is_last(outcome) else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.unfinished:
            self._dispatcher.cancel(self._requests)


def _as_piece(update: Update, on_progress: OnProgress) -> Piece | None:
    index, news = update
    if isinstance(news, Completion):
        return index, news
    if on_progress:
        on_progress(news)
    return None


def _joined(pieces: list[Piece], requests: int) -> list[Completion]:
    answers: list[list[Completion]] = [[] for _ in range(requests)]
    for index, piece in pieces:
        answers[index].append(piece)
    return [join(answer) for answer in answers]
