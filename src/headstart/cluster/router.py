"""Chooses a replica for each prompt. It knows nothing of Ray, so a simulation can drive it.

It does not ask what a replica has cached. It remembers what it sent there, and forgets as the
replica's own pool does: least recently used first, and the end of a prompt before its beginning.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from headstart.backends.base import PAGE_TOKENS
from headstart.cache.hashes import Tenant

# Costs are in tokens of a prompt. One that is prefilled again counts double, since it also delays
# whoever comes next. So a replica is overloaded once its queue is twice what its cache would save.
_UNCACHED, _RUNNING = 2, 256


def page_keys(tokens: Sequence[int], tenant: Tenant) -> list[int]:
    """One for each whole page and all before it. A collision would cost only time."""
    starts = range(0, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS)
    pages = (tuple(tokens[start : start + PAGE_TOKENS]) for start in starts)
    return list(itertools.accumulate(pages, lambda *both: hash(both), initial=hash(tenant)))[1:]


@dataclass
class _Load:
    """What the router believes of one replica."""

    capacity: int  # in pages
    held: OrderedDict[int, None] = field(default_factory=OrderedDict)
    to_prefill: int = 0  # tokens
    running: int = 0
    chosen_at: int = -1


@dataclass
class LoadLease:
    """The load that a request adds to its replica."""

    replica: int
    _load: _Load
    _to_prefill: int

    def started(self) -> None:
        self._load.to_prefill -= self._to_prefill
        self._to_prefill = 0

    def ended(self) -> None:
        self.started()
        self._load.running -= 1


class Router:
    """Sends a prompt where its first token should come soonest: by cache hits, then by load."""

    def __init__(self, max_batch: int) -> None:
        self.max_batch = max_batch
        self._loads: dict[int, _Load] = {}
        self._turns = itertools.count()

    def add(self, replica: int, pages: int) -> None:
        self._loads[replica] = _Load(pages)

    def remove(self, replica: int) -> None:
        self._loads.pop(replica, None)

    def choose(self, keys: Sequence[int], tokens: int) -> int:
        """Of equals, the one with the emptiest cache, and then the one that has waited longest."""

        def cost(replica: int) -> tuple[bool, int, int, int]:
            load = self._loads[replica]
            delay = (
                _UNCACHED * _uncached(load, keys, tokens)
                + load.to_prefill
                + _RUNNING * load.running
            )
            return load.running >= self.max_batch, delay, len(load.held), load.chosen_at

        return min(self._loads, key=cost)

    def assign(self, replica: int, keys: Sequence[int], tokens: int) -> LoadLease:
        load = self._loads[replica]
        lease = LoadLease(replica, load, to_prefill := _uncached(load, keys, tokens))
        load.to_prefill += to_prefill
        load.running += 1
        load.chosen_at = next(self._turns)
        for key in reversed(keys):
            load.held[key] = None
            load.held.move_to_end(key)
        while len(load.held) > load.capacity:
            load.held.popitem(last=False)
        return lease


def _uncached(load: _Load, keys: Sequence[int], tokens: int) -> int:
    return tokens - PAGE_TOKENS * sum(1 for _ in itertools.takewhile(load.held.__contains__, keys))
