"""The pool of pages, which is also the prefix cache: a page keeps its contents until reused."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its own tokens and, through `previous_key`, by all those before."""
    return sha256(previous_key + array("I", tokens).tobytes()).digest()


class PagePool:
    """Each page is held (by one or more requests), idle (held by none, but cached) or free."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pages, self.page_tokens = pages, page_tokens
        # A stack, so that memory which was already touched is used again first.
        self._free = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * pages
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest beginning of `keys`."""
        return [self._page_by_key[key] for key in takewhile(self._page_by_key.__contains__, keys)]

    def acquire(self, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Hold the `cached` pages and `fresh` empty ones after them: all, or else none."""
        if fresh + sum(page in self._idle for page in cached) > self.available:
            return None
        for page in cached:
            self._idle.pop(page, None)
        pages = [
            *cached,
            *(self._free.pop() if self._free else self._evict() for _ in range(fresh)),
        ]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full, computed page to later requests."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # Tail first: a page is useless without those before it, so it should be evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
