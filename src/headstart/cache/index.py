"""Finds the page that shares the longest beginning with an address."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from headstart.cache.hashes import TOKEN_BYTES, Address

Page = TypeVar("Page", int, str)  # a number in the pool, or the name of a file


class Match(NamedTuple, Generic[Page]):
    length: int  # in tokens
    page: Page


class PrefixIndex(Generic[Page]):
    """The pages of one place are kept sorted, which makes the best match a neighbour."""

    def __init__(self) -> None:
        self._places: dict[bytes, list[tuple[bytes, Page]]] = {}

    def add(self, address: Address, page: Page) -> None:
        insort(self._places.setdefault(address.place, []), (address.tokens, page))

    def remove(self, address: Address, page: Page) -> None:
        entries = self._places[address.place]
        del entries[bisect_left(entries, (address.tokens, page))]
        if not entries:
            del self._places[address.place]

    def longest(self, address: Address) -> Match[Page] | None:
        entries = self._places.get(address.place, [])
        at = bisect_left(entries, (address.tokens,))
        matches = [
            Match(_common_tokens(tokens, address.tokens), page)
            for tokens, page in entries[max(0, at - 1) : at + 1]
        ]
        return max((match for match in matches if match.length), default=None)

    def longest_of(self, addresses: Iterable[Address]) -> Match[Page] | None:
        return max(filter(None, map(self.longest, addresses)), default=None)

    def covering(self, address: Address) -> Page | None:
        """A page that holds all these tokens, and perhaps more."""
        match = self.longest(address)
        return match.page if match and match.length == address.length else None

    def covered(self, address: Address) -> Page | None:
        """A page that holds only a beginning of these tokens."""
        entries = self._places.get(address.place, [])
        at = bisect_left(entries, (address.tokens,))
        return entries[at - 1][1] if at and address.tokens.startswith(entries[at - 1][0]) else None


def _common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differing_bits = (int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * TOKEN_BYTES)
