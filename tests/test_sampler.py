import numpy as np
import pytest
import torch
import transformers

from headstart import EngineError, _native
from headstart.sampling.logprobs import score
from headstart.sampling.params import SamplingParams
from headstart.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2.5, 700).astype(np.float32)
DRAWS = 6000
ISAS = _native.supported_isas()


def draws(count, logits=LOGITS, isa=ISAS[0], **options):
    sampler = Sampler(SamplingParams(**options), isa)
    return [sampler.sample(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.6, 0, 1.0), (2.0, 9, 1.0), (1.0, 0, 0.7), (1.5, 40, 0.8), (1.0, 9999, 0.99)],
)
@pytest.mark.parametrize("isa", ISAS)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p, isa):
    scores = torch.tensor(LOGITS)[None].double() / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy() * DRAWS
    tokens = draws(DRAWS, isa=isa, temperature=temperature, top_k=top_k, top_p=top_p, seed=0)
    counts = np.bincount(tokens, minlength=len(LOGITS))

    common = expected >= 10
    assert not counts[expected == 0].any()
    assert counts[common].all()
    deviations = [*(counts - expected)[common], (counts - expected)[~common].sum()]
    variances = [*expected[common], max(expected[~common].sum(), 1)]
    chi_squared = (np.square(deviations) / variances).sum()
    assert chi_squared < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}],
)
def test_each_limit_is_greedy(options):
    assert set(draws(20, **options)) == {LOGITS.argmax()}


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_k": 10**30}, {"top_p": 0.999}])
def test_an_impossible_token_is_never_drawn_and_ties_are_kept(options):
    logits = np.full(600, -np.inf, np.float32)
    logits[[255, 599]] = 0
    assert set(draws(200, logits, temperature=1e300, seed=0, **options)) == {255, 599}


def test_a_seed_fixes_the_draws_and_none_does_not():
    assert draws(50, seed=7) == draws(50, seed=7) != draws(50, seed=-7)
    assert draws(50) != draws(50)


def test_broken_logits_are_an_error_and_not_token_zero():
    with pytest.raises(EngineError, match="not finite"):
        draws(1, np.full(9, np.nan, np.float32), temperature=0)


def test_a_token_that_is_part_of_a_character_has_a_name_of_its_own():
    assert score(LOGITS, 3, 0, lambda _: b"\xe4\xb8").token == r"bytes:\xe4\xb8"
