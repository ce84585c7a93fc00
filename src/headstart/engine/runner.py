"""A loaded model on its thread, as callers on other threads and event loops use it."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing
from queue import SimpleQueue
from typing import Self, TypeVar

from headstart.checkpoint.base import Source
from headstart.engine.completion import Completion, Progress, join
from headstart.engine.loading import load, make_engine
from headstart.engine.request import Request
from headstart.engine.thread import Delivery, EngineThread, Mailbox, is_last
from headstart.settings import Settings

Piece = tuple[int, Completion]  # with its request's index
Update = tuple[int, Completion | Progress]
OnProgress = Callable[[Progress], object] | None
Prepared = TypeVar("Prepared")


class Runner:
    """Closing a generator of pieces cancels its requests, and so does an error in one of them.

    It closes by itself once nothing refers to it, and every unfinished request does.
    """

    def __init__(self, source: Source, settings: Settings, taken: int = 0) -> None:
        _, self.intake, backend = load(source, settings, taken)
        self.prompts, self.max_batch = self.intake.prompts, settings.max_batch
        self.weight_bytes = backend.weight_bytes
        self.reserved_bytes = backend.reserved_bytes
        self._preparing = 0
        self.prefix_cache = settings.caches_prefixes
        self._thread = EngineThread(make_engine(backend, settings))
        # Also runs at exit, which must not find the thread inside a native call.
        self.close = weakref.finalize(self, self._thread.close)

    @property
    def healthy(self) -> bool:
        return self._thread.end_reason is None

    @property
    def queued(self) -> int:
        """About how many requests the batch has no room for."""
        return max(0, self._preparing + self._thread.backlog - self.max_batch)

    def set_max_batch(self, requests: int) -> None:
        self.max_batch = requests
        self._thread.set_max_batch(requests)

    def pieces(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> Generator[Piece, None, None]:
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        mailbox = Mailbox(inbox.put)
        with _Submission(self._thread, requests, mailbox, bool(on_progress)) as submission:
            while submission.unfinished:
                if piece := _as_piece(submission.open(inbox.get()), on_progress):
                    yield piece

    async def updates_async(
        self, requests: Sequence[Request], *, with_progress: bool
    ) -> AsyncGenerator[Update]:
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        mailbox = Mailbox(inbox.put_nowait, asyncio.get_running_loop())
        with _Submission(self._thread, requests, mailbox, with_progress) as submission:
            while submission.unfinished:
                yield submission.open(await inbox.get())

    async def pieces_async(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> AsyncGenerator[Piece]:
        updates = self.updates_async(requests, with_progress=bool(on_progress))
        async with aclosing(updates):
            async for update in updates:
                if piece := _as_piece(update, on_progress):
                    yield piece

    def complete(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> list[Completion]:
        with closing(self.pieces(requests, on_progress)) as pieces:
            return _joined(list(pieces), len(requests))

    async def complete_async(
        self, requests: Sequence[Request], on_progress: OnProgress = None
    ) -> list[Completion]:
        async with aclosing(self.pieces_async(requests, on_progress)) as pieces:
            return _joined([piece async for piece in pieces], len(requests))

    async def prepare(self, make: Callable[[], Prepared]) -> Prepared:
        """Tokenize and compile off the event loop. Raises while a reply can still say why."""
        self._thread.check()
        self._preparing += 1
        try:
            return await asyncio.to_thread(make)
        finally:
            self._preparing -= 1


class _Submission:
    def __init__(
        self, thread: EngineThread, requests: Sequence[Request], mailbox: Mailbox, progress: bool
    ) -> None:
        self._thread, self._requests, self.unfinished = thread, requests, len(requests)
        for request in requests:
            request.reports_progress = progress
        thread.submit(requests, mailbox)

    def open(self, delivery: Delivery) -> Update:
        index, outcome = delivery
        if isinstance(outcome, Exception):
            raise outcome
        self.unfinished -= is_last(outcome)
        return index, outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.unfinished:
            self._thread.cancel(self._requests)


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
