"""The engine's bookkeeping, over a backend whose logits are a checksum of what its pages hold."""

import zlib
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stepping import ScriptedBudget

from headstart.engine.budget import TimedBudget
from headstart.engine.completion import Completion
from headstart.engine.engine import Engine
from headstart.engine.request import Request, share_prefix
from headstart.sampling.drafts import Drafter

PAGE = 4


def checksum(tokens):
    return zlib.crc32(array("i", tokens))


class ChecksumBackend:
    """Like real K/V, what a slot holds depends on every token before it."""

    page_tokens = PAGE

    def __init__(self, pages):
        self.pages = pages
        self.slots = [None] * (pages * PAGE)
        self.tokens_read = 0

    def step(self, batch):
        rows = []
        self.tokens_read += len(batch.tokens)
        assert len(set(batch.slots)) == len(batch.slots)
        for i, length in enumerate(batch.lengths):
            pages = batch.pages[batch.page_starts[i] : batch.page_starts[i + 1]]
            table = [page * PAGE + offset for page in pages for offset in range(PAGE)]
            for row in range(batch.row_starts[i], batch.row_starts[i + 1]):
                position = batch.positions[row]
                history = [self.slots[slot] for slot in table[:position]]
                tokens = [token for token, _ in history] + [batch.tokens[row]]
                assert all(held == checksum(tokens[: p + 1]) for p, (_, held) in enumerate(history))
                assert batch.slots[row] == table[position]
                self.slots[table[position]] = tokens[-1], checksum(tokens)
                rows.append([checksum(tokens)])
            assert position == length - 1
        self.outputs = np.array(rows)[batch.output_rows]

    def head(self, first, count):
        return self.outputs[first : first + count]

    def copy_page(self, source, target):
        self.slots[target * PAGE : (target + 1) * PAGE] = self.slots[source * PAGE :][:PAGE]


def new_request(prompt, new_tokens):
    def consume(request, position, logits):
        assert logits[0] == checksum(request.tokens)
        return Completion(
            text="",
            token_ids=[int(logits[0]) % 2],
            finish_reason="length" if len(request.tokens) + 1 == len(prompt) + new_tokens else None,
            prompt_tokens=len(prompt),
            cached_tokens=request.cached_tokens,
        )

    return Request(list(prompt), consume, next_output=len(prompt) - 1)


def new_engine(pages, chunks=(8,), prefix_cache=True):
    return Engine(ChecksumBackend(pages), ScriptedBudget(chunks), prefix_cache=prefix_cache)


def step(engine):
    """Returns the requests that got a token."""
    outcomes = engine.step()
    for _, outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [request for request, _ in outcomes]


def add(engine, prompt, new_tokens, drafts=False):
    request = new_request(prompt, new_tokens)
    request.guess = Drafter(len(prompt) + new_tokens).propose if drafts else None
    engine.scheduler.add(request)
    return request


def add_siblings(engine, prefix, tails, new_tokens, drafts=False):
    requests = [add(engine, prefix + tail, new_tokens, drafts) for tail in tails]
    share_prefix(requests, len(prefix))
    return requests


def finish(engine):
    while engine.scheduler.running or engine.scheduler.waiting:
        step(engine)


# Two letters and runs of them, so that prompts often share their beginnings.
prompts = st.builds(
    lambda run, tail: [0] * run + tail,
    st.integers(0, 10),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
)
tails = st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=2, max_size=4)
actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 16), st.booleans())),
    st.tuples(st.just("siblings"), st.tuples(prompts, tails, st.integers(1, 12), st.booleans())),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("cancel"), st.integers(0, 30)),
)


@settings(max_examples=300)
@given(
    st.lists(actions, min_size=8, max_size=40),
    st.integers(8, 14),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.booleans(),
)
def test_every_request_ends_right_and_no_page_leaks(script, pages, chunks, prefix_cache):
    engine = new_engine(pages, chunks, prefix_cache)
    scheduler, lengths, cancelled = engine.scheduler, {}, set()

    def checked_step():
        queued = [*scheduler.running, *scheduler.waiting]
        step(engine)
        if queued:  # the oldest is never preempted, and never kept waiting
            assert queued[0].pages or len(queued[0].tokens) == lengths[queued[0]]
        held = {page for request in scheduler.running for page in request.pages}
        assert len(held) + engine.pool.available == pages

    for action, argument in script:
        if action == "add":
            lengths[add(engine, *argument)] = len(argument[0]) + argument[1]
        elif action == "siblings":
            lengths |= {r: len(r.tokens) + argument[2] for r in add_siblings(engine, *argument)}
        elif action == "step":
            for _ in range(argument):
                checked_step()
        elif lengths:
            cancelled.add(victim := list(lengths)[argument % len(lengths)])
            scheduler.remove(victim)

    # Even recomputing everything for every token, one token a step, would be done by then.
    for _ in range(32 * sum(lengths.values())):
        if scheduler.running or scheduler.waiting:
            checked_step()
    assert all(len(r.tokens) == length for r, length in lengths.items() if r not in cancelled)
    assert sorted(engine.pool.acquire(pages)) == list(range(pages))


@settings(max_examples=30)
@given(st.integers(20, 60), st.integers(2, 8), st.integers(16, 40))
def test_an_endless_supply_of_short_prompts_cannot_starve_a_long_one(long, short, pages):
    engine = new_engine(pages, chunks=(short,), prefix_cache=False)
    for _ in range(3):
        add(engine, [1] * short, 1)
    request = add(engine, [0] * long, 1)
    for _ in range(10 * long):
        add(engine, [1] * short, 1)
        if request in step(engine):
            break
    assert len(request.tokens) == long + 1


def test_a_short_prompt_overtakes_a_long_one_and_streams_never_pause():
    engine = new_engine(40)
    stream = add(engine, [1], 50)
    long = add(engine, [0] * 64, 1)
    assert step(engine) == [stream]
    short = add(engine, [1, 0, 1], 1)
    assert step(engine) == [stream, short]
    assert long.computed == 8 + 5


def test_the_youngest_is_preempted_and_waits_for_another_to_end():
    engine = new_engine(4)
    old, young = add(engine, [0] * 4, 10), add(engine, [1] * 4, 10)
    while young not in engine.scheduler.waiting or not old.pages:
        step(engine)
    while old in engine.scheduler.running:
        assert step(engine) == [old]
    while len(young.tokens) < 14:
        step(engine)
    assert (old.preempted_at, young.preempted_at) == (None, 0)
    assert young.cached_tokens == 0  # its own pages, found again, were no saving


@pytest.mark.parametrize("length", [1, 3, 8, 30])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_shared_prefix_is_read_once(length, prefix_cache):
    engine = new_engine(40, prefix_cache=prefix_cache)
    add_siblings(engine, [1] * length, [[0], [1], [0, 0]], 1)
    finish(engine)
    assert engine._backend.tokens_read == length + 4


def test_a_follower_takes_over_from_a_cancelled_leader_and_holds_no_one_up():
    engine = new_engine(40, prefix_cache=False)
    leader, *followers = add_siblings(engine, [1] * 30, [[0], [1], [1]], 1)
    short = add(engine, [0, 0], 1)
    assert step(engine) == [short]
    step(engine)
    engine.scheduler.remove(leader)
    finish(engine)
    assert [len(follower.tokens) for follower in followers] == [32, 32]
    assert engine._backend.tokens_read == 2 + 30 + 1 + 1


def test_shared_beginnings_are_evicted_last():
    engine = new_engine(4, chunks=(99,))
    for prompt in ([0] * 13, [1] * 7):
        add(engine, prompt, 1)
        step(engine)
    again = add(engine, [0] * 13, 1)
    step(engine)
    assert again.cached_tokens == 8


def test_a_request_that_fails_takes_no_other_with_it():
    engine = new_engine(8)
    broken, sound = add(engine, [0, 0, 0], 1), add(engine, [1, 1], 1)
    broken.consume, broken.next_output = lambda *_: 1 / 0, 0
    (first, piece), (second, error) = engine.step()
    assert (first, piece.finish_reason) == (sound, "length")
    assert (second, type(error)) == (broken, ZeroDivisionError)
    assert engine.pool.available == 8


def test_the_budget_follows_measured_speed():
    budget = TimedBudget()
    budget.record(500, seconds=0.5)
    budget.record(1, seconds=0.1)  # decoding says nothing about reading
    assert (budget.prompt_tokens(streams=0), budget.prompt_tokens(streams=10)) == (512, 190)
    budget.record(100, seconds=60)
    assert budget.prompt_tokens(streams=200) == 32
