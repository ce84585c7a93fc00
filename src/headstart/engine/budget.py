"""How much of the waiting prompts a step may read."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

from headstart.engine.costs import CostModel, Work, work_of
from headstart.engine.request import Chunk, Request

# Steps vary by about this much, even on an idle machine.
_HEADROOM = 0.85
# However slow the streams are, prompts get half as much time as they do.
_MIN_SHARE = 0.5
# With no stream, only arrivals and cancellations wait for a step. It lasts long enough to make
# reading the weights a small part of it, within these bounds.
_QUIET_SECONDS, _QUIET_WEIGHT_READS = (0.5, 2.0), 40


class Allowance(Protocol):
    """What is left of one step."""

    def has_time(self) -> bool:
        """Whether more pages may be read from disk first. True while nothing is done."""

    def grant(self, request: Request) -> int:
        """How many of its pending tokens join the step. The first to ask gets at least one."""


class Budget(Protocol):
    def allow(self, streams: Sequence[Chunk], *, background: bool) -> Allowance:
        """For a step that decodes `streams`, or that only reads ahead."""

    def record(self, work: Work, seconds: float) -> None:
        """Learn from a finished step."""


class TimedBudget:
    def __init__(self, max_stall: float, weight_bytes: int, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._stall, self._costs = max_stall * _HEADROOM, CostModel(weight_bytes)

    def allow(self, streams: Sequence[Chunk], *, background: bool) -> Allowance:
        decoding = self._costs.seconds(work_of(streams, steps=1))
        hurried = max(self._stall - decoding, _MIN_SHARE * decoding)
        if streams:
            return _TimedAllowance(self._costs, self._max_tokens, hurried, hurried)
        least, most = _QUIET_SECONDS
        quiet = min(max(least, _QUIET_WEIGHT_READS * decoding), most)
        # Whoever asked for a read-ahead is about to send the real request.
        seconds = quiet / 2 if background else quiet
        return _TimedAllowance(self._costs, self._max_tokens, seconds, hurried)

    def record(self, work: Work, seconds: float) -> None:
        self._costs.record(work, seconds)


class _TimedAllowance:
    def __init__(self, costs: CostModel, max_tokens: int, seconds: float, hurried: float) -> None:
        self._costs, self._seconds, self._hurried = costs, seconds, hurried
        self._start, self._has_read = time.perf_counter(), False
        self._tokens, self._max_tokens, self._planned = 0, max_tokens, 0.0

    def has_time(self) -> bool:
        nothing_done, self._has_read = not (self._has_read or self._tokens), True
        return nothing_done or self._left() > 0

    def grant(self, request: Request) -> int:
        def cost(count: int) -> float:
            chunk = Chunk(request, request.computed, request.computed + count)
            return self._costs.seconds(work_of([chunk]))

        counts = range(1, min(request.pending, self._max_tokens - self._tokens) + 1)
        count = bisect_right(counts, self._left(), key=cost) or int(not self._tokens)
        self._tokens += count
        self._planned += cost(count)
        if count == request.pending:  # its first token should not wait for a longer prompt's chunk
            self._seconds = min(self._seconds, self._hurried)
        return count

    def _left(self) -> float:
        return self._seconds - (time.perf_counter() - self._start) - self._planned
