"""A request's logits are the same bits: batched, chunked, cached, preempted, drafted or early."""

import itertools
import time
from types import SimpleNamespace

import checkpoints
import numpy as np
import pytest
from checkpoints import random_tokens
from families import DENSE, EXPERTS, UNEVEN
from stepping import scripted_engine
from transformers import Qwen3Config

from headstart import _native
from headstart.checkpoint.base import Source
from headstart.engine.sequence import SequenceState
from headstart.loader.loading import load
from headstart.settings import Settings

PROMPT = random_tokens(500)  # its answer crosses a page and a segment boundary
OPTIONS = {"max_tokens": 90, "seed": 1, "ignore_eos": True}
# Qwen3's first layer is Llama's with norms on its heads, and its second has a window.
WINDOW = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
MODELS = {"qwen3": checkpoints.llama(Qwen3Config, **WINDOW), "gpt2": checkpoints.gpt2()}
# Experts and sinks, capped scores, queries that grow, shared KV, the delta rule and convolutions.
# The first two and Gemma 4 have sliding layers beside full ones, and all of Mixtral's slide.
NAMES = "gpt_oss", "gemma2", "ministral3", "gemma4_text", "qwen3_5_text", "lfm2", "mixtral"
OTHERS = {name: (DENSE | EXPERTS | UNEVEN)[name] for name in NAMES}


class Bench:
    def __init__(self, folder, chunks=(1024,), **settings):
        _, self.input_processor, backend = load(
            Source(str(folder)), Settings(speculation=False, **settings)
        )
        self.engine = scripted_engine(backend, chunks)

    def add(self, prompt, *, prompt_logits=False, **options):
        """Returns the request, and a dict that will hold its logits by position."""
        rows = {}

        def observe(sequence, position, logits):
            assert position not in rows
            rows[position] = logits.copy()
            return consume(sequence, position, logits)

        options["prompt_logprobs"] = 0 if prompt_logits else None
        sequence = SequenceState(self.input_processor.request(prompt, OPTIONS | options))
        consume, sequence.consumer.consume = sequence.consumer.consume, observe
        sequence.consumer.draw = lambda _: None  # so that every row of logits is seen
        self.engine.scheduler.add(sequence)
        return sequence, rows

    def finish(self):
        while self.engine.scheduler.running or self.engine.scheduler.waiting:
            for _, outcome in self.engine.step():
                assert not isinstance(outcome, Exception), outcome


def cases():
    """Those that differ from the usual case in more than one way are in a slow group."""
    isas = _native.supported_isas()
    usual = "qwen3", "int8", isas[0]
    for each in itertools.product(MODELS, ["int8", "bf16", "fp32"], isas):
        marks = pytest.mark.slow(group="numerics") if len({*each} - {*usual}) > 1 else ()
        yield pytest.param(each, marks=marks, id="-".join(each))
    yield pytest.param(("qwen3", "int4", isas[0]), id="int4")
    for family in OTHERS:
        yield pytest.param((family, *usual[1:]), id=family)


@pytest.fixture(scope="module", params=list(cases()))
def case(request, tmp_path_factory):
    """A way to make engines, and a check against the request run alone on one thread.

    That run names its instruction set, so it has no matrix unit. The others use one if they can.
    """
    family, dtype, isa = request.param
    folder = checkpoints.write(tmp_path_factory.mktemp(family), (MODELS | OTHERS)[family])

    def make(threads=2, **options):
        named = None if isa == _native.supported_isas()[0] else isa
        return Bench(folder, dtype=dtype, isa=named, threads=threads, **options)

    alone = Bench(folder, dtype=dtype, isa=isa, threads=1)
    expected_request, expected = alone.add(PROMPT, prompt_logits=True)
    alone.finish()

    def check(request, rows):
        assert request.token_ids == expected_request.token_ids
        assert len(rows) >= OPTIONS["max_tokens"]
        assert all(
            np.array_equal(row.view("u4"), expected[i].view("u4")) for i, row in rows.items()
        )

    def reusable(tokens):
        """A recurrent state is cached only at the end of a page."""
        return tokens - tokens % 64 if alone.engine.backend.state_pages else tokens

    return SimpleNamespace(
        state_pages=alone.engine.backend.state_pages,
        make=make,
        check=check,
        reusable=reusable,
        tokens=expected_request.token_ids,
        logits=expected,
    )


@pytest.mark.parametrize("threads", [2, 3])
def test_on_more_threads(case, threads):
    bench = case.make(threads)
    watched = bench.add(PROMPT, prompt_logits=True)
    bench.finish()
    case.check(*watched)


@pytest.mark.parametrize("chunks", [(1,), (64,), (5, 63, 2, 130, 7, 257)])
def test_chunked_any_way(case, chunks):
    bench = case.make(chunks=chunks)
    watched = bench.add(PROMPT, prompt_logits=True)
    bench.finish()
    case.check(*watched)


def test_in_a_crowd(case):
    bench = case.make(chunks=(97,))
    for seed, length in enumerate([1, 70, 300], 1):
        bench.add(random_tokens(length, seed), prompt_logits=length == 70)
    watched = bench.add(PROMPT)
    for seed in range(4, 12):
        bench.engine.step()
        bench.add(random_tokens(seed * 31, seed), max_tokens=seed * 9)
    bench.finish()
    case.check(*watched)


def test_from_the_prefix_cache(case):
    bench = case.make()
    bench.add(PROMPT[:330] + random_tokens(100, seed=1))
    bench.finish()
    for cached_tokens in (330, 499):
        request, rows = bench.add(PROMPT)
        bench.finish()
        assert request.num_cached_tokens == case.reusable(cached_tokens)
        case.check(request, rows)


@pytest.mark.parametrize("shared", [1, 320, 499])
def test_branched_off_a_shared_prefix(case, shared):
    bench = case.make(chunks=(200,))
    bench.add(PROMPT[:shared] + random_tokens(30, seed=1))
    request, rows = bench.add(PROMPT)
    bench.finish()
    case.check(request, rows)


def test_preempted(case):
    bench = case.make(kv_tokens=640 + 128 * case.state_pages)  # so that both can start
    bench.add(random_tokens(60, seed=1), max_tokens=300)  # outlasts it, and evicts its pages
    request, rows = bench.add(PROMPT)
    bench.engine.scheduler._admit_waiting()
    bench.engine.kv_cache.pool.acquire(case.state_pages)  # the room that was left for a snapshot
    if bench.engine.backend.groups.sliding:  # which free as many pages as the replies need
        pool, taken = bench.engine.kv_cache.pool, []
        while request.num_older_at_preemption is None:
            bench.engine.step()
            taken += pool.acquire(pool.available)
        pool.release(taken)
    bench.finish()
    assert request.num_older_at_preemption is not None
    case.check(request, rows)


def test_decoded_ahead_and_interrupted(case):
    """The backend samples, so the logits that are checked come from the KV that this leaves."""
    bench = case.make()
    request, _ = bench.add(PROMPT)
    del request.consumer.draw
    for step in range(OPTIONS["max_tokens"] - 5):
        if step % 17 == 9:
            other, _ = bench.add(PROMPT[: step * 5], max_tokens=step % 3 * 4 + 1)
            del other.consumer.draw
        if step % 23 == 22:
            bench.engine.abort(other)
        bench.engine.step()
        while step % 2 and bench.engine.backend.is_decoding_ahead():
            time.sleep(0)
    bench.finish()
    assert request.token_ids == case.tokens

    follower, rows = bench.add(request.token_ids[:580], max_tokens=1)
    bench.finish()
    assert follower.num_cached_tokens == case.reusable(579)
    assert np.array_equal(rows[579], case.logits[579])


def test_drafted_rightly_and_wrongly(case):
    bench, steps = case.make(), []

    def propose(tokens, streams):
        steps.append(len(tokens))
        draft = case.tokens[len(tokens) : len(tokens) + 7]
        if len(steps) % 3 and draft:
            draft[len(steps) % len(draft)] ^= 1
        return draft

    request, rows = bench.add(PROMPT)
    request.consumer.propose = propose
    bench.finish()
    assert len(steps) < OPTIONS["max_tokens"] / 3
    case.check(request, rows)

    # Pages that held wrong guesses for a while were published only once they were right.
    follower, rows = bench.add(request.token_ids[:580], max_tokens=10, temperature=0)
    bench.finish()
    assert follower.num_cached_tokens == case.reusable(579)
    assert np.array_equal(rows[579], case.logits[579])
