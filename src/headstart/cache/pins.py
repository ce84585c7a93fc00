"""Keeps chosen prompts' pages from being evicted, each for a time, within a limit on them all."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from headstart.cache.addresses import Address
from headstart.cache.pool import PagePool
from headstart.errors import Fault, RequestError

logger = logging.getLogger(__name__)


class _Pin(NamedTuple):
    expiry: float
    pages: list[int]


class Pins:
    """A prompt is named by the address of its last page."""

    def __init__(
        self, pool: PagePool, most_tokens: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pool, self._clock = pool, clock
        self._most_pages = pool.pages // 2 if most_tokens is None else pool.pages_for(most_tokens)
        self._pins: dict[Address, _Pin] = {}

    @property
    def pages(self) -> set[int]:
        return {page for pin in self._pins.values() for page in pin.pages}

    def hold(self, prompt: Address, pages: Sequence[int], seconds: float) -> None:
        """Pin held pages, or give a pinned prompt a new lifetime. One of zero unpins it."""
        self.expire()
        if prompt in self._pins:
            self._pins[prompt] = self._pins[prompt]._replace(expiry=self._clock() + seconds)
        elif seconds:
            self._check_room(pages)
            self._pool.acquire(0, pages)
            self._pins[prompt] = _Pin(self._clock() + seconds, list(pages))

    def expire(self) -> None:
        now = self._clock()
        for prompt in [prompt for prompt, pin in self._pins.items() if pin.expiry <= now]:
            self._pool.release(self._pins.pop(prompt).pages)

    def give_way(self) -> bool:
        """Drop the pin that would end soonest, for a request that could not run even alone."""
        if not self._pins:
            return False
        pin = self._pins.pop(min(self._pins, key=self._pins.__getitem__))
        self._pool.release(pin.pages)
        kind = "preloaded" if math.isinf(pin.expiry) else "pinned"
        logger.warning("A request needed the room of a %s prompt. Raise kv_tokens.", kind)
        return True

    def _check_room(self, pages: Sequence[int]) -> None:
        if len(self.pages.union(pages)) > self._most_pages:
            raise RequestError(
                "The prompt was read and is cached, but not pinned: pinned prompts may hold "
                f"{self._most_pages * self._pool.page_tokens} tokens in all. Unpin another, or "
                "raise pin_tokens.",
                "pin_seconds",
                Fault.CONFLICT,
            )
