"""Decides which requests run, and which of their tokens each step computes. No tensors here."""

import math
from bisect import bisect_right, insort
from heapq import nsmallest
from itertools import accumulate
from operator import attrgetter

from headstart.engine import safety
from headstart.engine.budget import Allowance, Budget
from headstart.engine.kv_cache_manager import KVCacheManager
from headstart.engine.request import TOKENS_OVERTAKEN_PER_TOKEN_AGED, Chunk, Request
from headstart.errors import Fault, RequestError

# To lose a place in the batch counts as this many tokens, since its taker may decode for long.
_TOKENS_OVERTAKEN_PER_ADMISSION = 512

_by_arrival = attrgetter("arrival")


class Scheduler:
    """The oldest running request always advances, provided that each fits in the pool alone."""

    def __init__(self, kv_cache: KVCacheManager, max_batch: int, vocab_size: int) -> None:
        self._kv_cache, self.max_batch, self._vocab_size = kv_cache, max_batch, vocab_size
        self.running: list[Request] = []  # oldest first
        self.waiting: list[Request] = []
        self._arrived = self._ended = 0

    def add(self, request: Request) -> None:
        """Raises RequestError if it could never run, or would read ahead over a pinned prompt."""
        safety.check_tokens(request.tokens, self._vocab_size)
        pool = self._kv_cache.pool
        if not 0 < pool.pages_for(len(request.tokens)) <= pool.num_pages:
            raise RequestError(
                f"The prompt has {len(request.tokens)} tokens, but the K/V pool takes from 1 to "
                f"{pool.num_pages * pool.page_tokens}."
            )
        self._open(request)
        if request.known == request.next_output:  # so that a busy server still renews pins
            request.read_ahead = False
        if request.read_ahead and not self._kv_cache.fits_beside_pins(request):
            raise RequestError(
                "The pinned prompts leave no room to read this one ahead. "
                "Unpin one, or raise kv_tokens.",
                fault=Fault.CONFLICT,
            )
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Forget a finished or cancelled request. One that is already gone is ignored."""
        if request in self.running:
            self.running.remove(request)
            self._kv_cache.release(request)
            self._ended += 1
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self, budget: Budget) -> list[Chunk]:
        """A token for each stream, then as much as the budget allows of the most urgent prompts."""
        for request in self.running:
            if request.pending > 1:
                self._kv_cache.catch_up(request)
        self._kv_cache.tidy()
        self._grow_running()
        self._admit_what_fits()

        streams = [request for request in self.running if request.pending == 1]
        chunks = [self._decoding_chunk(request, len(streams)) for request in streams]
        if prompts := [request for request in self.running if request.pending > 1]:
            allowance = budget.allow(chunks, background=prompts[0].read_ahead)
            chunks += self._prompt_chunks(prompts, allowance)
        return chunks

    def _open(self, request: Request) -> None:
        request.arrival = self._arrived
        self._arrived += 1
        self._kv_cache.open(request)

    def _drop_a_pin(self) -> bool:
        """A preload is pinned for good, so it is read again once the engine is idle."""
        if (prompt := self._kv_cache.pins.give_way()) is None:
            return False
        preload = self._kv_cache.preloads.request_for(prompt)
        if preload and preload.pin_seconds == math.inf:
            self._open(preload)
            self.waiting.append(preload)
        return True

    def _decoding_chunk(self, request: Request, streams: int) -> Chunk:
        if request.guess:
            request.draft = safety.draft_for(request, streams, self._vocab_size)
            # A guess never causes a preemption, nor holds a page that a waiting request needs.
            wanted = len(request.tokens) + len(request.draft)
            if self.waiting or not self._kv_cache.grow(request, wanted):
                room = len(request.pages) * self._kv_cache.pool.page_tokens - len(request.tokens)
                del request.draft[room:]
            self._kv_cache.stats.drafts += bool(request.draft)
            self._kv_cache.stats.draft_tokens += len(request.draft)
        return Chunk(request, request.computed, request.computed + 1 + len(request.draft))

    def _prompt_chunks(self, prompts: list[Request], allowance: Allowance) -> list[Chunk]:
        chunks, begun = [], set()
        for request in sorted(prompts, key=_urgency):
            if not self._kv_cache.restore(request, allowance.has_time):
                break
            next_token = self._kv_cache.next_token(request)
            if next_token in begun and request.computed < request.reusable:
                continue  # it gets from the cache what the other computes
            if not (count := allowance.grant(request)):
                break
            begun.add(next_token)
            chunks.append(
                Chunk(request, request.computed, self._kv_cache.chunk_end(request, count))
            )
        self._age([*prompts, *self.waiting], chunks)
        return chunks

    def _age(self, requests: list[Request], chunks: list[Chunk]) -> None:
        read = sorted((chunk.request.arrival, chunk.end - chunk.start) for chunk in chunks)
        totals = [0, *accumulate(count for _, count in read)]
        arrivals = [arrival for arrival, _ in read]
        for request in requests:
            request.overtaken += totals[-1] - totals[bisect_right(arrivals, request.arrival)]

    def _grow_running(self) -> None:
        index = 0
        while index < len(self.running):
            request = self.running[index]
            if self._kv_cache.grow(request, len(request.tokens)):
                index += 1
            elif len(self.running) > 1 or not self._drop_a_pin():
                self._suspend_youngest().preempted_at = self._ended
                self._kv_cache.stats.preemptions += 1

    def _admit_what_fits(self) -> None:
        """No request is passed over for not fitting, or a long one might never get its turn."""
        if self.running and self.running[0].read_ahead:  # so it is alone
            if all(request.read_ahead for request in self.waiting):
                return
            self._suspend_youngest()
        room, latest = max(0, self.max_batch - len(self.running)), -1
        for request in nsmallest(room, self.waiting, key=_turn):
            if not self._admit(request):
                break
            latest = max(latest, request.arrival)
        for request in self.waiting:
            if request.arrival < latest:
                request.overtaken += _TOKENS_OVERTAKEN_PER_ADMISSION

    def _admit(self, request: Request) -> bool:
        # Until another request ends, a preempted one would only be preempted again.
        if request.preempted_at == self._ended or (request.read_ahead and self.running):
            return False
        while not self._kv_cache.admit(request):
            if self.running or not self._drop_a_pin():
                return False
        self.waiting.remove(request)
        insort(self.running, request, key=_by_arrival)
        return True

    def _suspend_youngest(self) -> Request:
        request = self.running.pop()
        self._kv_cache.release(request)
        self.waiting.append(request)
        return request


def _urgency(request: Request) -> tuple[int, int]:
    """Lowest first: the least left to read, with ageing so that a long prompt cannot starve."""
    left = len(request.tokens) - max(request.computed, request.known)
    return left * TOKENS_OVERTAKEN_PER_TOKEN_AGED - request.overtaken, request.arrival


def _turn(request: Request) -> tuple[int, int, int]:
    """Lowest first: preempted requests, then new ones by urgency, then read-ahead."""
    if request.preempted_at is not None:
        return 0, 0, request.arrival
    return (2, 0, request.arrival) if request.read_ahead else (1, *_urgency(request))
