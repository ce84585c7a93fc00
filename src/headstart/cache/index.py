"""Finds the page that shares the longest prefix with a key."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from headstart.cache.hashes import TOKEN_BYTES, PageKey

Page = TypeVar("Page", int, str)  # a number in the pool, or the name of a file


class Match(NamedTuple, Generic[Page]):
    """A page, and how many tokens it shares with a key."""

    length: int  # in tokens
    page: Page


class PrefixIndex(Generic[Page]):
    """Pages with one prefix hash are sorted by their tokens, so the best match is a neighbour."""

    def __init__(self) -> None:
        self._by_prefix: dict[bytes, list[tuple[bytes, Page]]] = {}

    def add(self, key: PageKey, page: Page) -> None:
        insort(self._by_prefix.setdefault(key.prefix_hash, []), (key.tokens, page))

    def remove(self, key: PageKey, page: Page) -> None:
        entries = self._by_prefix[key.prefix_hash]
        del entries[bisect_left(entries, (key.tokens, page))]
        if not entries:
            del self._by_prefix[key.prefix_hash]

    def longest(self, key: PageKey) -> Match[Page] | None:
        entries = self._by_prefix.get(key.prefix_hash, [])
        at = bisect_left(entries, (key.tokens,))
        matches = [
            Match(_common_tokens(tokens, key.tokens), page)
            for tokens, page in entries[max(0, at - 1) : at + 1]
        ]
        return max((match for match in matches if match.length), default=None)

    def longest_of(self, keys: Iterable[PageKey]) -> Match[Page] | None:
        return max(filter(None, map(self.longest, keys)), default=None)

    def covering(self, key: PageKey) -> Page | None:
        """A page that holds all these tokens, and perhaps more."""
        match = self.longest(key)
        return match.page if match and match.length == key.length else None

    def covered(self, key: PageKey) -> Page | None:
        """A page that holds only a prefix of these tokens."""
        entries = self._by_prefix.get(key.prefix_hash, [])
        at = bisect_left(entries, (key.tokens,))
        return entries[at - 1][1] if at and key.tokens.startswith(entries[at - 1][0]) else None


def _common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differing_bits = (int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * TOKEN_BYTES)
