"""Gives requests their pages, filled with whatever the cache already has."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from headstart.backends.base import Backend, PageBytes
from headstart.cache.disk import DiskTier
from headstart.cache.hashes import PageHashes, PageKey
from headstart.cache.pins import Pins
from headstart.cache.pool import PagePool
from headstart.engine.preloads import Preloads, Spell
from headstart.engine.request import Request
from headstart.engine.stats import EngineStats


class KVCacheManager:
    def __init__(
        self,
        backend: Backend,
        *,
        prefix_cache: bool,
        pin_tokens: int | None = None,
        disk: DiskTier | None = None,
        spell: Spell | None = None,
    ) -> None:
        self._backend, self._size, self._policy = backend, backend.page_tokens, backend.policy
        self._prefix_cache, self.disk = prefix_cache, disk
        self.pool = PagePool(backend.num_pages, backend.page_tokens)
        self.pins, self.stats = Pins(self.pool, pin_tokens), EngineStats()
        self.preloads = Preloads(spell)

    def open(self, request: Request) -> None:
        """Prepare a new request, and see how much of it is known."""
        if self._policy.evicts:
            request.evicts, request.shareable, request.guess = True, 0, None
        elif self._policy.decodes_sparsely:
            request.shareable = request.prompt_length
        scopes = [b"%d" % request.family]
        if self._prefix_cache:
            scopes = request.tenant.scopes(self.disk.numerics if self.disk else b"")
        preloaded = self.preloads.readable_by(request)
        request.trail = PageHashes(request.tokens, scopes, self._size, preloaded)
        if request.tenant.api_key is None:
            self.preloads.add(self._last_key(request), request)
        for index in range(self.pool.pages_for(request.reusable)):
            keys = request.trail.readable(index, request.reusable)
            held = self.pool.longest(keys)
            stored = self.disk.find(keys) if self.disk else None
            request.known += max(held.length if held else 0, stored[1] if stored else 0)
            if request.known < (index + 1) * self._size:
                break

    def admit(self, request: Request) -> bool:
        """Give the request pages for all its tokens, so that no prompt stalls half read."""
        trail, end, pool = request.trail, request.reusable, self.pool
        shared = self._shared(request)
        if last := pool.longest(trail.readable(len(shared), end)):
            pool.touch(last.page)  # lest it be evicted just before it is copied
        pages = pool.acquire(pool.pages_for(len(request.tokens)) - len(shared), shared)
        if pages is None:
            return False
        for index in range(len(shared), end // self._size):
            pool.promise(pages[index], trail.key(index, end))
        request.pages = pages
        self.catch_up(request)
        return True

    def fits_beside_pins(self, request: Request) -> bool:
        pinned = self.pins.pages
        others = pinned.difference(self._shared(request))
        return self.pool.pages_for(len(request.tokens)) + len(others) <= self.pool.num_pages

    def grow(self, request: Request, tokens: int) -> bool:
        missing = self.pool.pages_for(tokens - request.evicted) - len(request.pages)
        pages = self.pool.acquire(missing) if missing > 0 else []
        request.pages += pages or ()
        return pages is not None

    def catch_up(self, request: Request) -> None:
        """Skip the tokens that are in memory by now, whoever computed them."""
        request.stopwatch.enter("cache")
        while request.computed < request.reusable:
            index = request.computed // self._size
            own, start = request.pages[index], index * self._size
            length = self.pool.filled(own)
            if length < self._size:
                best = self.pool.longest(request.trail.readable(index, request.reusable))
                if best and best.length > length:
                    self._backend.copy_page(best.page, own)
                    length = best.length
            self._skip_to(request, start + length)
            if length < self._size:
                break
        request.stopwatch.enter("queue")

    def restore(self, request: Request, has_time: Callable[[], bool]) -> bool:
        """Skip the tokens that are on disk. False if time ran out before they did."""
        while self.disk:
            self.catch_up(request)
            if not (stored := list(islice(self._stored(request, self.disk), self.disk.readers))):
                break
            if not has_time():
                return False
            request.stopwatch.enter("cache")
            pages = [(key, partial(self._import, request, end)) for key, end in stored]
            for (_, end), intact in zip(stored, self.disk.read(pages), strict=True):
                if not intact:
                    break
                self.stats.restored_tokens += self._skip_to(request, end)
        request.known = request.computed
        return True

    def next_token(self, request: Request) -> PageKey:
        """The same for two requests only if they would compute the same thing next."""
        return request.trail.key(request.computed // self._size, request.computed + 1)

    def chunk_end(self, request: Request, count: int) -> int:
        """Whole pages suit compiled shapes, and sparse prefill, which chooses for one at a time."""
        end = request.computed + count
        whole_pages = end - end % self._size
        wants_pages = self._backend.pads or self._policy.coverage is not None
        splits = wants_pages and count < request.pending
        return whole_pages if splits and whole_pages > request.computed else end

    def commit(self, request: Request, end: int) -> None:
        """Note that tokens[:end] have their K/V, and offer them to other requests."""
        first = request.computed // self._size
        self._advance(request, end)
        if request.evicts and end >= request.prompt_length:
            self._free_evicted(request)
        if self.disk:  # a page that is still filling is not worth a write for every token
            ends_prompt = not request.pending and not request.is_answering
            last = self.pool.pages_for(end) if ends_prompt else end // self._size
            self._keep(request.pages[first : min(last, self.disk.max_pages)], self.disk)

    def pin(self, request: Request, seconds: float) -> None:
        self.pins.hold(self._last_key(request), request.pages, seconds, request.tenant.api_key)

    def release(self, request: Request) -> None:
        if self.disk:
            # The beginning should be the first to be written, and the last to be evicted.
            pages = request.pages[: self.disk.max_pages]
            self._keep(pages + pages[::-1], self.disk)
        self.pool.release(request.pages)
        request.pages, request.computed, request.evicted = [], 0, 0

    def tidy(self) -> None:
        """Free what has been kept for long enough."""
        self.pins.expire()
        if not self._prefix_cache:
            self.pool.forget_idle()

    def _last_key(self, request: Request) -> PageKey:
        """That of its last page, which names the whole prompt."""
        length = len(request.tokens)
        return request.trail.key(self.pool.pages_for(length) - 1, length)

    def _free_evicted(self, request: Request) -> None:
        """The step has moved what it kept into the first slots."""
        request.evicted = request.computed - int(self._policy.kv_budget(request.computed))
        needed = self.pool.pages_for(len(request.tokens) + 1 - request.evicted)
        self.pool.release(request.pages[needed:])
        del request.pages[needed:]

    def _shared(self, request: Request) -> list[int]:
        """Its first pages, as far as they are in the pool already, whole or promised."""
        pages: list[int] = []
        for index in range(request.reusable // self._size):
            if (page := self.pool.find(request.trail.readable(index, request.reusable))) is None:
                break
            pages.append(page)
        return pages

    def _stored(self, request: Request, disk: DiskTier) -> Iterator[tuple[PageKey, int]]:
        """The next pages on disk, each with how far it would take the request."""
        reached = request.computed
        while reached < request.reusable:
            index = reached // self._size
            found = disk.find(request.trail.readable(index, request.reusable))
            if not found or (end := index * self._size + found[1]) <= reached:
                return
            yield found[0], end
            if end % self._size:
                return
            reached = end

    def _import(self, request: Request, end: int, content: PageBytes) -> None:
        index, last = divmod(end - 1, self._size)
        if self.pool.filled(request.pages[index]) <= last:  # a shared page may have more already
            self._backend.import_page(request.pages[index], content)

    def _skip_to(self, request: Request, end: int) -> int:
        # Its own pages, found again after a preemption, are no saving.
        saved = max(0, end - request.furthest)
        request.cached_tokens += saved
        self.stats.cached_tokens += saved
        self._advance(request, end)
        return saved

    def _advance(self, request: Request, end: int) -> None:
        shared = min(end, request.shareable)
        for index in range(request.computed // self._size, self.pool.pages_for(shared)):
            self.pool.record(request.pages[index], request.trail.key(index, shared))
        request.advance_to(end)

    def _keep(self, pages: list[int], disk: DiskTier) -> None:
        for page in pages:
            if key := self.pool.contents(page):
                disk.keep(key, partial(self._backend.export_page, page))
