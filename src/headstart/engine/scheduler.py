"""Decides which tokens each step computes, and who holds pages. No tensors here."""

from collections import deque
from collections.abc import Callable

from headstart.cache.pool import PagePool, page_key
from headstart.engine.budget import Budget
from headstart.engine.request import Chunk, Request

# A waiting prompt counts as one token shorter for every four that other prompts get to read.
_TOKENS_READ_PER_TOKEN_AGED = 4


class Scheduler:
    """The oldest request always advances, provided that each could fit in the pool alone.

    Requests are admitted in order of arrival and preempted in the reverse order, so both queues
    stay sorted, and every running request is older than every waiting one.
    """

    def __init__(
        self,
        pool: PagePool,
        copy_page: Callable[[int, int], None],
        *,
        prefix_cache: bool,
        max_batch: int,
    ) -> None:
        self._pool, self._copy_page, self._prefix_cache = pool, copy_page, prefix_cache
        self.max_batch = max_batch
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._clock = 0  # prompt tokens read
        self._ended = 0

    def add(self, request: Request) -> None:
        request.arrival = self._clock
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Forget a finished or cancelled request. One that is already gone is ignored."""
        if request in self.running:
            self.running.remove(request)
            self._release(request)
            self._ended += 1
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self, budget: Budget) -> list[Chunk]:
        """A token for each stream, then as much as the budget allows of the most urgent prompts."""
        self._grow_running()
        while self.waiting and len(self.running) < self.max_batch and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        streams = [request for request in self.running if request.pending == 1]
        chunks = [self._decoding_chunk(request, len(streams)) for request in streams]
        left = budget.prompt_tokens(streams=len(streams))
        for request in sorted((r for r in self.running if r.pending > 1), key=_urgency):
            count = min(request.pending, left)
            if not count:
                break
            chunks.append(Chunk(request, request.computed, request.computed + count))
            self._clock += count
            left -= count
        return chunks

    def commit(self, request: Request, end: int) -> None:
        """Note that tokens[:end] have their K/V, and publish the pages which that fills."""
        size = self._pool.page_tokens
        before, request.computed = request.computed, end
        if before // size < end // size:
            keys = self._page_keys(request, end)
            for index in range(before // size, len(keys)):
                self._pool.publish(request.pages[index], keys[index])
        if request.prefix and before < request.prefix.length <= end:
            for follower in self._followers(request):
                self._branch_off(follower, request, request.prefix.length)

    def _decoding_chunk(self, request: Request, streams: int) -> Chunk:
        if request.guess:
            request.draft = request.guess(request.tokens, streams)
            # A guess never causes a preemption, nor holds a page that a waiting request needs.
            if self.waiting or not self._grow(request, len(request.tokens) + len(request.draft)):
                room = len(request.pages) * self._pool.page_tokens - len(request.tokens)
                del request.draft[room:]
        return Chunk(request, request.computed, len(request.tokens) + len(request.draft))

    def _grow_running(self) -> None:
        index = 0
        while index < len(self.running):
            request = self.running[index]
            if self._grow(request, len(request.tokens)):
                index += 1
            else:
                self._preempt_youngest()

    def _grow(self, request: Request, tokens: int) -> bool:
        missing = self._pool.pages_for(tokens) - len(request.pages)
        pages = self._pool.acquire(missing) if missing > 0 else []
        request.pages += pages or ()
        return pages is not None

    def _preempt_youngest(self) -> None:
        request = self.running.pop()
        self._release(request)
        request.preempted_at = self._ended
        self.waiting.appendleft(request)

    def _admit(self, request: Request) -> bool:
        """Give the request pages for all its tokens, so that no prompt stalls half read."""
        # Until another request ends, a preempted one would only be preempted again.
        if request.preempted_at == self._ended:
            return False
        size, shared = self._pool.page_tokens, request.prefix.length if request.prefix else 0
        # Logits are not cached, so a token whose logits are wanted runs even on a hit.
        known = self._pool.find(self._page_keys(request, request.next_output))
        cached_tokens, leader = len(known) * size, None
        if shared > cached_tokens:
            leader = next((other for other in self.running if other.prefix is request.prefix), None)
        if leader:
            known = leader.pages[: shared // size]
        pages = self._pool.acquire(self._pool.pages_for(len(request.tokens)) - len(known), known)
        if pages is None:
            return False
        request.pages, request.computed, request.leader = pages, cached_tokens, leader
        if leader and leader.computed >= shared:
            self._branch_off(request, leader, shared)
        if request.preempted_at is None:
            request.cached_tokens = cached_tokens
        return True

    def _branch_off(self, follower: Request, leader: Request, shared: int) -> None:
        """The two hold the prefix's full pages together, but each writes to its own last one."""
        last, used = divmod(shared, self._pool.page_tokens)
        if used:
            self._copy_page(leader.pages[last], follower.pages[last])
        follower.leader, follower.computed = None, shared

    def _followers(self, leader: Request) -> list[Request]:
        return [other for other in self.running if other.leader is leader]

    def _release(self, request: Request) -> None:
        if request.prefix and (followers := self._followers(request)):
            heir, size = followers[0], self._pool.page_tokens
            heir.computed = min(request.computed, request.prefix.length // size * size)
            for follower in followers:
                follower.leader = None if follower is heir else heir
        self._pool.release(request.pages)
        request.pages, request.computed, request.leader = [], 0, None

    def _page_keys(self, request: Request, tokens: int) -> list[bytes]:
        """Keys for the full pages among the first `tokens`: none, without the prefix cache."""
        size, keys = self._pool.page_tokens, request.page_keys
        count = tokens // size if self._prefix_cache else 0
        for start in range(len(keys) * size, count * size, size):
            keys.append(page_key(keys[-1] if keys else b"", request.tokens[start : start + size]))
        return keys[:count]


def _urgency(request: Request) -> int:
    """Lowest first: the least left to read, with ageing so that a long prompt cannot starve."""
    return request.pending * _TOKENS_READ_PER_TOKEN_AGED + request.arrival
