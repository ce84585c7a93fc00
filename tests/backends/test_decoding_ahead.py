"""The `cpu` backend begins the next decode step by itself. test_same_bits.py checks its bits."""

import asyncio
import time
import weakref

import numpy as np
import pytest
from checkpoints import random_tokens

from headstart import LLM, AsyncLLM
from headstart.backends.base import Batch, Draw
from headstart.backends.cpu.backend import CpuBackend
from headstart.checkpoint.base import Source
from headstart.loader.loading import load
from headstart.settings import Settings

PROMPT = random_tokens(10)


def batch_of(tokens, start, page=0):
    return Batch.of_sequence(tokens, start, [page], 64)


def decode_and_wait(backend, token, position):
    (token,) = backend.step_and_decode_ahead(batch_of([token], position), [Draw()])
    while backend.is_decoding_ahead():
        time.sleep(0)
    return token


@pytest.fixture
def backends(tiny):
    """The second has one thread, and so never decodes ahead. Both have the prompt in page 0."""
    both = [load(Source(str(tiny)), Settings(threads=threads))[-1] for threads in (2, 1)]
    assert [each.decodes_ahead for each in both] == [True, False]
    for backend in both:
        backend.step(batch_of(PROMPT, 0))
        backend.step(batch_of(PROMPT[::-1], 0, page=1))
    return both


def test_the_step_that_was_foreseen_is_not_computed_again(backends):
    backend, _ = backends
    seconds = []
    for position in range(10, 50, 2):  # a busy machine may cut some of them short
        token = decode_and_wait(backend, 5, position)
        backend.take_profile()
        backend.step(batch_of([token], position + 1))
        seconds.append(sum(backend.take_profile().values()))
    assert min(seconds) == 0


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.3}, {"logprobs": 2}])
def test_the_next_step_begins_after_the_host_has_sampled(tiny, options, monkeypatch):
    begun, decode_ahead = [], CpuBackend.decode_ahead

    def spy(backend, batch, tokens):
        begun.extend(tokens)
        decode_ahead(backend, batch, tokens)

    monkeypatch.setattr(CpuBackend, "decode_ahead", spy)
    results = []
    for threads in (1, 2):
        with LLM(tiny, threads=threads, speculation=False) as llm:
            results.append(llm.generate(PROMPT, seed=3, max_tokens=80, ignore_eos=True, **options))
    alone, ahead = results
    assert (ahead.token_ids, ahead.logprobs) == (alone.token_ids, alone.logprobs)
    assert begun == list(ahead.token_ids[1:-1])


@pytest.mark.parametrize("change", ["nothing", "token", "page", "copy", "import"])
def test_a_step_that_differs_from_the_foreseen_one_starts_again(backends, change):
    token = decode_and_wait(backends[0], 5, 10)
    backends[1].step(batch_of([5], 10))
    assert token == backends[1].compute_logits(0, 1).argmax()

    def logits(backend):
        backend.step(batch_of([token ^ (change == "token")], 11, page=int(change == "page")))
        return backend.compute_logits(0, 1)

    other_page = backends[1].export_page(1)
    for backend in backends:
        if change == "copy":
            backend.copy_page(1, 0)
        if change == "import":
            backend.import_page(0, other_page)
    assert np.array_equal(*map(logits, backends))


@pytest.mark.parametrize("attention", ["dense", "loki"])
@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {}, {"temperature": 0.7, "top_k": 9, "min_p": 0.01}]
)
def test_a_seed_gives_one_text_whoever_samples(tiny, options, attention):
    """A neighbour that wants logprobs sends each of its steps to the host's sampler."""
    options = options | {"seed": 3, "max_tokens": 80, "ignore_eos": True}
    prompt, settings = random_tokens(300), {"attention": attention, "speculation": False}

    async def beside_neighbours(llm):
        async def neighbours():
            for _ in range(4):
                await llm.generate(PROMPT, max_tokens=5, logprobs=1)

        return (await asyncio.gather(llm.generate(prompt, **options), neighbours()))[0]

    with LLM(tiny, threads=1, **settings) as llm:
        expected = llm.generate(prompt, **options).token_ids
    with AsyncLLM(tiny, threads=2, **settings) as llm:
        assert asyncio.run(beside_neighbours(llm)).token_ids == expected


def test_a_model_can_be_freed_in_the_middle_of_such_a_step(tiny, backends):
    for _ in range(20):
        backend = load(Source(str(tiny)), Settings(threads=2))[-1]
        backend.step_and_decode_ahead(batch_of([5], 1), [Draw()])
        del backend
    assert decode_and_wait(backends[0], 5, 10) == decode_and_wait(backends[0], 5, 10)


def test_freeing_a_model_does_not_wait_for_the_step_of_another(tiny, backends):
    """Here that step would never end, since it is what frees the model."""
    others = [load(Source(str(tiny)), Settings(threads=2))[-1]]
    others[0].step_and_decode_ahead(batch_of([5], 1), [Draw()])
    other = weakref.ref(others[0])
    backends[0]._plan.add_observer([], lambda *_: others.clear())
    backends[0].step(batch_of(PROMPT, 0))
    assert other() is None
