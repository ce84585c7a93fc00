"""One step: schedule, compute, and hand each request its logits."""

import time
from collections.abc import Iterator

import numpy as np

from headstart.backends.base import Backend, Batch
from headstart.cache.pool import PagePool
from headstart.engine.budget import Budget
from headstart.engine.completion import Completion
from headstart.engine.request import Chunk, Request
from headstart.engine.scheduler import Scheduler
from headstart.sampling.params import Logits

Outcome = Completion | Exception

# Logits are made for this many rows at a time: 3,000 rows of a 49k vocabulary would take 590 MB.
_HEAD_ROWS = 48


class Engine:
    def __init__(
        self, backend: Backend, budget: Budget, *, prefix_cache: bool, max_batch: int = 256
    ) -> None:
        self._backend, self._budget = backend, budget
        self.pool = PagePool(backend.pages, backend.page_tokens)
        self.scheduler = Scheduler(
            self.pool, backend.copy_page, prefix_cache=prefix_cache, max_batch=max_batch
        )

    def step(self) -> list[tuple[Request, Outcome]]:
        """Advance the scheduled requests by one forward pass."""
        chunks = self.scheduler.schedule(self._budget)
        if not chunks:
            return []
        started = time.perf_counter()
        batch, outputs = _pack(chunks, self._backend.page_tokens)
        self._backend.step(batch)
        for request, _, end in chunks:
            request.started = request.started or started
            self.scheduler.commit(request, end - len(request.draft))
        outcomes = [
            (request, outcome)
            for (request, position), logits in zip(outputs, self._logits(len(outputs)), strict=True)
            if (outcome := self._advance(request, position, logits)) is not None
        ]
        self._budget.record(len(batch.tokens), time.perf_counter() - started)
        return outcomes

    def _logits(self, rows: int) -> Iterator[Logits]:
        for first in range(0, rows, _HEAD_ROWS):
            yield from self._backend.head(first, min(_HEAD_ROWS, rows - first))

    def _advance(self, request: Request, position: int, logits: Logits) -> Outcome | None:
        if position >= request.computed:  # it has ended, or this row's guess was wrong
            return None
        try:
            piece = request.consume(request, position, logits)
        except Exception as error:  # fails this request alone
            self.scheduler.remove(request)
            return error
        request.next_output = position + 1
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


def _pack(chunks: list[Chunk], page_tokens: int) -> tuple[Batch, list[tuple[Request, int]]]:
    """The batch, and the request and position of each of its output rows."""
    outputs: list[tuple[Request, int]] = []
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
        for position in chunk.outputs():
            outputs.append((request, position))
            output_rows.append(row_starts[-1] + position - chunk.start)
        row_starts.append(len(tokens))
        page_starts.append(len(pages))
    lengths = [chunk.end for chunk in chunks]
    fields = tokens, positions, slots, row_starts, lengths, page_starts, pages, output_rows
    return Batch(*(np.array(field, np.int32) for field in fields)), outputs
