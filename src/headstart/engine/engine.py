"""One step: schedule, compute, and hand each request its logits."""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from headstart.backends.base import Backend, Batch
from headstart.cache.pool import PagePool
from headstart.engine.budget import Budget
from headstart.engine.completion import Completion
from headstart.engine.request import Chunk, Request
from headstart.engine.scheduler import Scheduler

Outcome = Completion | Exception

# Logits are made for this many rows at a time: 3,000 rows of a 49k vocabulary would take 590 MB.
_HEAD_ROWS = 48


class Engine:
    def __init__(self, backend: Backend, budget: Budget, *, prefix_cache: bool) -> None:
        self._backend, self._budget = backend, budget
        self.pool = PagePool(backend.pages, backend.page_tokens)
        self.scheduler = Scheduler(self.pool, prefix_cache=prefix_cache)

    def step(self) -> list[tuple[Request, Outcome]]:
        """Advance the scheduled requests by one forward pass."""
        chunks = self.scheduler.schedule(self._budget)
        if not chunks:
            return []
        started = time.perf_counter()
        batch = _pack(chunks, self._backend.page_tokens)
        self._backend.step(batch)
        for request, _, end in chunks:
            self.scheduler.commit(request, end - len(request.draft))
        outcomes = [
            (request, outcome)
            for request, logits in self._logits(chunks)
            if (outcome := self._advance(request, logits)) is not None
        ]
        self._budget.record(len(batch.tokens), time.perf_counter() - started)
        return outcomes

    def _logits(self, chunks: list[Chunk]) -> Iterator[tuple[Request, NDArray[np.float32]]]:
        owners = [chunk.request for chunk in chunks for _ in range(chunk.outputs)]
        for first in range(0, len(owners), _HEAD_ROWS):
            some = owners[first : first + _HEAD_ROWS]
            yield from zip(some, self._backend.head(first, len(some)), strict=True)

    def _advance(self, request: Request, logits: NDArray[np.float32]) -> Outcome | None:
        if request.next_output >= request.computed:  # it has ended, or this row's guess was wrong
            return None
        try:
            piece = request.consume(request, logits)
        except Exception as error:  # fails this request alone
            self.scheduler.remove(request)
            return error
        request.next_output += 1
        if piece is None:
            return None
        request.tokens += piece.token_ids
        if piece.finish_reason:
            self.scheduler.remove(request)
        elif request.draft[:1] == piece.token_ids:  # so its K/V and the next row are right too
            del request.draft[0]
            self.scheduler.commit(request, len(request.tokens))
        else:
            request.draft.clear()
        return piece


def _pack(chunks: list[Chunk], page_tokens: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    pages: list[int] = []
    output_rows: list[int] = []
    row_starts, page_starts = [0], [0]
    for chunk in chunks:
        request, span = chunk.request, range(chunk.start, chunk.end)
        tokens += request.tokens[chunk.start : chunk.end] + request.draft
        positions += span
        slots += [request.pages[p // page_tokens] * page_tokens + p % page_tokens for p in span]
        pages += request.pages
        output_rows += range(len(tokens) - chunk.outputs, len(tokens))
        row_starts.append(len(tokens))
        page_starts.append(len(pages))
    lengths = [chunk.end for chunk in chunks]
    fields = tokens, positions, slots, row_starts, lengths, page_starts, pages, output_rows
    return Batch(*(np.array(field, np.int32) for field in fields))
