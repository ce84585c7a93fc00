"""One step: schedule, compute, and hand each request its logits."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from headstart.backends.base import Backend, Batch
from headstart.engine import safety
from headstart.engine.budget import Budget
from headstart.engine.costs import work_of
from headstart.engine.kv_cache_manager import KVCacheManager
from headstart.engine.outputs import Completion, Progress
from headstart.engine.request import Chunk, Request
from headstart.engine.scheduler import Scheduler
from headstart.engine.stats import EngineStats
from headstart.sampling.params import Logits

EngineOutput = Completion | Progress | Exception

# Logits are made for this many rows at a time: 3,000 rows of a 49k vocabulary would take 590 MB.
_HEAD_ROWS = 48


class Engine:
    def __init__(
        self, backend: Backend, kv_cache: KVCacheManager, budget: Budget, max_batch: int
    ) -> None:
        self.backend, self.kv_cache, self._budget = backend, kv_cache, budget
        self.scheduler = Scheduler(kv_cache, max_batch, backend.vocab_size)

    def step(self) -> list[tuple[Request, EngineOutput]]:
        """Advance the scheduled requests by one forward pass."""
        chunks = self.scheduler.schedule(self._budget)
        outcomes = self._compute(chunks) if chunks else []
        return outcomes + [
            (request, _progress(request))
            for request in self.scheduler.running
            if request.reports_progress and not request.is_answering
        ]

    def run(self, requests: Iterable[Request] = ()) -> Iterator[tuple[Request, Completion]]:
        """Add these and step, on the calling thread, until nothing is left to do."""
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.running or self.scheduler.waiting:
            yield from self.step_or_raise()

    def step_or_raise(self) -> Iterator[tuple[Request, Completion]]:
        for request, outcome in self.step():
            if isinstance(outcome, Exception):
                raise outcome
            if isinstance(outcome, Completion):
                yield request, outcome

    def stats(self) -> EngineStats:
        """From any thread, at the price that its figures may be of different moments."""
        pool, disk = self.kv_cache.pool, self.kv_cache.disk
        return replace(
            self.kv_cache.stats,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            num_pages=pool.num_pages,
            held_pages=pool.num_pages - pool.available,
            idle_pages=pool.idle,
            disk_bytes=disk.stored_bytes if disk else 0,
        )

    def close(self) -> None:
        """Sees to it that what was computed reaches the disk."""
        if self.kv_cache.disk:
            self.kv_cache.disk.close()

    def _compute(self, chunks: list[Chunk]) -> list[tuple[Request, EngineOutput]]:
        started, work = time.perf_counter(), work_of(chunks, steps=1)
        batch, outputs = _pack(chunks, self.backend.page_tokens)
        for chunk in chunks:
            chunk.request.stopwatch.enter("prefill")
        self.backend.step(batch)
        for request, _, end in chunks:
            self.kv_cache.commit(request, end - len(request.draft))
        outcomes = [
            (request, outcome)
            for (request, position), logits in zip(outputs, self._logits(len(outputs)), strict=True)
            if (outcome := self._advance(request, position, logits)) is not None
        ]
        for chunk in chunks:
            chunk.request.stopwatch.enter("queue")
        self._budget.record(work, time.perf_counter() - started)
        return outcomes

    def _logits(self, rows: int) -> Iterator[Logits]:
        for first in range(0, rows, _HEAD_ROWS):
            yield from self.backend.compute_logits(first, min(_HEAD_ROWS, rows - first))

    def _advance(self, request: Request, position: int, logits: Logits) -> EngineOutput | None:
        if position >= request.computed:  # it has ended, or this row's guess was wrong
            return None
        try:
            piece = request.consume(request, position, logits)
            safety.check_tokens(piece.token_ids if piece else (), self.backend.vocab_size)
            if piece and request.pin_seconds is not None:
                self.kv_cache.pin(request, request.pin_seconds)
        except BaseException as error:  # fails this request alone
            self.scheduler.remove(request)
            return safety.request_failure(error)
        request.next_output = position + 1
        if piece is None:
            return None
        request.is_answering = True
        request.stopwatch.enter("decode")
        request.tokens += piece.token_ids
        if piece.finish_reason:
            piece = replace(piece, timings=request.stopwatch.read())
            self.scheduler.remove(request)
        elif request.draft[:1] == piece.token_ids:  # so its K/V and the next row are right too
            del request.draft[0]
            self.kv_cache.stats.accepted_draft_tokens += 1
            self.kv_cache.commit(request, len(request.tokens))
        else:
            request.draft.clear()
        return piece


def _progress(request: Request) -> Progress:
    return Progress(
        prompt_tokens=len(request.tokens),
        done_tokens=request.computed,
        cached_tokens=request.cached_tokens,
    )


def _pack(chunks: list[Chunk], page_tokens: int) -> tuple[Batch, list[tuple[Request, int]]]:
    """The batch, and the request and position of each of its output rows."""
    outputs: list[tuple[Request, int]] = []
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    pages: list[int] = []
    output_rows: list[int] = []
    query_start_loc, page_starts = [0], [0]
    for chunk in chunks:
        request, span = chunk.request, range(chunk.start, chunk.end)
        tokens += request.tokens[chunk.start : chunk.end] + request.draft
        positions += span
        stored = range(chunk.start - request.evicted, chunk.end - request.evicted)
        slots += [request.pages[i // page_tokens] * page_tokens + i % page_tokens for i in stored]
        pages += request.pages
        for position in chunk.outputs():
            outputs.append((request, position))
            output_rows.append(query_start_loc[-1] + position - chunk.start)
        query_start_loc.append(len(tokens))
        page_starts.append(len(pages))
    lengths = [chunk.end - chunk.request.evicted for chunk in chunks]
    prompt_lengths = [chunk.request.prompt_length for chunk in chunks]
    fields = tokens, positions, slots, query_start_loc, lengths, page_starts, pages, output_rows
    return Batch(*(np.array(field, np.int32) for field in (*fields, prompt_lengths))), outputs
