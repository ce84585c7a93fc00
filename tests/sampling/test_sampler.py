from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import log_softmax

from headstart import EngineError, _native
from headstart.sampling.logprobs import Scorer
from headstart.sampling.params import SamplingParams
from headstart.sampling.processors import stateful_processors, stateless_processors
from headstart.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2.5, 700).astype(np.float32)
DRAWS = 6000
ISAS = _native.supported_isas()


def draws(count, logits=LOGITS, isa=ISAS[0], **options):
    sampler = Sampler(SamplingParams(**options), isa)
    return [sampler.sample([], logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0),
        (0.6, 0, 1.0, 0),
        (2.0, 9, 1.0, 0),
        (1.0, 0, 0.7, 0),
        (1.5, 40, 0.8, 0),
        (1.0, 9999, 0.99, 0),
        (1.5, 0, 1.0, 0.02),
        (1.0, 0, 0.95, 0.1),
        (2.0, 60, 0.6, 0.1),
    ],
)
@pytest.mark.parametrize("isa", ISAS)
def test_draws_follow_the_distribution_that_transformers_defines(
    temperature, top_k, top_p, min_p, isa
):
    scores = torch.tensor(LOGITS)[None].double() / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy() * DRAWS
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    assert_follows(draws(DRAWS, isa=isa, seed=0, **options), expected)


def test_draws_follow_the_distribution_that_the_processors_leave():
    history, allowed = [3, 3, 9, 9, 9, 20], range(60)
    params = SamplingParams(
        seed=0,
        allowed_token_ids=allowed,
        logit_bias={4: 3.0, 9: 2.0, 600: 100},
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=-0.4,
    )
    scores = torch.tensor(LOGITS)[None].double()
    scores[0, [4, 9]] += torch.tensor([3.0, 2.0])
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([history]), scores)
    scores[0, [9, 20]] -= torch.tensor([0.5 - 3 * 0.4, 0.5 - 0.4])  # the prompt is [3, 3]
    scores[0, 60:] = -torch.inf
    processors = stateless_processors(params) + stateful_processors(params, 2)
    sampler = Sampler(params, ISAS[0], processors)
    tokens = [sampler.sample(history, LOGITS.copy()) for _ in range(DRAWS)]
    assert_follows(tokens, scores.softmax(-1)[0].numpy() * DRAWS)


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_draws_follow_the_distribution_that_a_constraint_leaves(top_p):
    constraint = SimpleNamespace(
        allows=lambda token: token % 2 == 0, mask=lambda logits: logits[1::2].fill(-np.inf)
    )
    scores = torch.tensor(LOGITS)[None].double()
    scores[0, 1::2] = -torch.inf
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy() * DRAWS
    sampler = Sampler(SamplingParams(seed=0, top_p=top_p), ISAS[0], constraint=constraint)
    assert_follows([sampler.sample([], LOGITS.copy()) for _ in range(DRAWS)], expected)


def assert_follows(tokens, expected):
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
    [
        {"temperature": 0},
        {"temperature": 1e-40},
        {"top_k": 1},
        {"top_p": 0},
        {"top_p": 1e-9},
        {"min_p": 1},
    ],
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
    assert Scorer(ISAS[0], lambda _: b"\xe4\xb8")(LOGITS, 3).token == r"bytes:\xe4\xb8"


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("size", [1, 15, 64, 700, 5000])
@pytest.mark.parametrize("spread", [0, 4, 400])
def test_logprobs_and_ranks_equal_float64s(isa, size, spread):
    logits = (np.resize(LOGITS, size) * spread).round()  # with ties
    expected, order = log_softmax(logits), np.argsort(-logits, kind="stable")
    entry = Scorer(isa, bytes)(logits, size // 2, 20)
    assert entry.logprob == pytest.approx(expected[size // 2], abs=1e-6)
    assert entry.rank == 1 + (logits > logits[size // 2]).sum()
    assert [(e.rank, e.token_id) for e in entry.top] == list(enumerate(order[:20], 1))
    assert [e.logprob for e in entry.top] == pytest.approx(expected[order[:20]], abs=1e-6)


@pytest.mark.parametrize("size", [1, 63, 64, 65, 700])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_a_mask_keeps_exactly_its_tokens(size, share):
    allowed, logits = np.random.default_rng(size).random(size) < share, LOGITS.copy()
    _native.mask_logits(logits[:size], np.packbits(allowed, bitorder="little").tobytes())
    assert np.array_equal(logits[:size], np.where(allowed, LOGITS[:size], -np.inf))
    assert np.array_equal(logits[size:], LOGITS[size:])
