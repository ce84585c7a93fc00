"""Routing by prefix against round-robin, on multi-turn chats: real, and simulated."""

import heapq
import itertools
import random
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest.mock import patch

import common
import numpy as np
from chats import Turn

from headstart import LLM
from headstart.cache.hashes import PageHashes, Tenant
from headstart.cache.pool import PagePool
from headstart.cluster import replica_pool
from headstart.cluster.router import Router, page_keys


class Load(NamedTuple):
    replicas: int
    chats: int
    turns: int
    system: int  # these count tokens
    document: int
    message: int
    reply: int
    pool: int


REAL = Load(2, 10, 4, system=128, document=320, message=30, reply=8, pool=4096)
SIMULATED = Load(100, 2000, 8, system=500, document=2000, message=50, reply=200, pool=65_536)
# Of a simulated replica: about what a 13B model should do on one large GPU.
PROMPT_TOKENS_A_SECOND, SECONDS_A_TOKEN, SECONDS_TO_TYPE, SECONDS_OF_ARRIVALS = (
    20_000,
    0.012,
    8,
    120,
)


class RoundRobin(Router):
    _next = itertools.count()

    def choose(self, keys: Sequence[int], tokens: int) -> int:
        return sorted(self._loads)[next(self._next) % len(self._loads)]


def replay(model: str, corpus: common.Corpus, router: type[Router]) -> list[Turn]:
    """Through Ray and real engines, with a client for each replica."""
    load, system = REAL, corpus.tokens[: REAL.system]
    histories = deque(system + corpus.prompt(load.document) for _ in range(load.chats))
    order = random.Random(0)

    def take_turn(_: int) -> Turn:
        histories.rotate(order.randrange(3))
        tokens, start = histories.popleft() + corpus.prompt(load.message), time.perf_counter()
        pieces = llm.stream(tokens, max_tokens=load.reply, temperature=0, ignore_eos=True)
        first = next(pieces)
        turn = Turn(time.perf_counter() - start, len(tokens), first.cached_tokens)
        histories.append(tokens + [token for each in (first, *pieces) for token in each.token_ids])
        return turn

    with (
        patch.object(replica_pool, "Router", router),
        LLM(model, replicas=load.replicas, kv_tokens=load.pool, context=2048) as llm,
        ThreadPoolExecutor(load.replicas) as clients,
    ):
        return list(clients.map(take_turn, range(load.chats * load.turns)))


class SimulatedReplica:
    """The engine's own page pool, and one prompt read at a time. Decoding delays nothing."""

    def __init__(self, pages: int) -> None:
        self._pool, self.busy_until = PagePool(pages, 64), 0.0

    def prefill(self, tokens: list[int], prompt_length: int) -> int:
        """How many of the prompt's tokens were cached."""
        pool, hashes = self._pool, PageHashes(tokens, [b""], 64)
        keys = [hashes.key(index, len(tokens)) for index in range(len(tokens) // 64)]
        found = (pool.find([key]) for key in keys[: prompt_length // 64])
        shared = list(itertools.takewhile(lambda page: page is not None, found))
        pages = pool.acquire(len(keys) - len(shared), shared)
        for page, key in list(zip(pages, keys, strict=True))[len(shared) :]:
            pool.record(page, key)
        pool.release(pages)
        return 64 * len(shared)


def simulate(kind: type[Router], load: Load) -> list[Turn]:
    chance, router, turns = random.Random(0), kind(256), []
    replicas = [SimulatedReplica(load.pool // 64) for _ in range(load.replicas)]
    for number in range(load.replicas):
        router.add(number, load.pool // 64)
    events, serials = [], itertools.count()

    def at(moment: float, action, *arguments) -> None:
        heapq.heappush(events, (moment, next(serials), action, arguments))

    def text(length: int) -> list[int]:
        start = chance.randrange(2**30)
        return list(range(start, start + length))

    def take_turn(now: float, history: list[int] | None, left: int) -> None:
        prompt = (history or system + text(load.document)) + text(load.message)
        keys, whole = page_keys(prompt, Tenant()), prompt + text(load.reply)
        ticket = router.assign(router.choose(keys, len(prompt)), keys, len(prompt))
        replica = replicas[ticket.replica]
        cached = replica.prefill(whole, len(prompt))
        reading = SECONDS_A_TOKEN + (len(prompt) - cached) / PROMPT_TOKENS_A_SECOND
        first = replica.busy_until = max(now, replica.busy_until) + reading
        turns.append(Turn(first - now, len(prompt), cached))
        last = first + load.reply * SECONDS_A_TOKEN
        at(first, lambda _: ticket.started())
        at(last, lambda _: ticket.ended())
        if left > 1:
            at(last + chance.expovariate(1 / SECONDS_TO_TYPE), take_turn, whole, left - 1)

    system = text(load.system)
    for _ in range(load.chats):
        at(chance.uniform(0, SECONDS_OF_ARRIVALS), take_turn, None, load.turns)
    while events:
        moment, _, action, arguments = heapq.heappop(events)
        action(moment, *arguments)
    return turns


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=1)
    arguments = parser.parse_args()
    corpus = common.Corpus(arguments.model, arguments.text)
    rows = [["Replicas", "Routing", "Prompt tokens cached", "First token p50, s", "mean", "p99"]]
    for title, run in {
        f"{REAL.replicas}, on Ray": lambda router: replay(arguments.model, corpus, router),
        f"{SIMULATED.replicas}, simulated": lambda router: simulate(router, SIMULATED),
    }.items():
        for name, router in {"by prefix": Router, "round-robin": RoundRobin}.items():
            seconds, asked, cached = zip(*run(router), strict=True)
            times = np.median(seconds), np.mean(seconds), np.percentile(seconds, 99)
            rows.append(
                [title, name, f"{sum(cached) / sum(asked):.0%}", *(f"{t:.3f}" for t in times)]
            )
    common.publish("replicas", arguments, *rows)


if __name__ == "__main__":
    main()
