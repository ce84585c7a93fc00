"""Gives a loaded model its scorer and its default budget for skimming.

A budget such as 1s is turned into tokens only here, by timing both models, so that a request's
answer never depends on the load of the moment.
"""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import cycle, islice, product

from headstart.client.engine_client import EngineClient
from headstart.client.scorer import shared_scorer
from headstart.engine.request import Request
from headstart.processing.prefill import PrefillTask
from headstart.settings import Settings

logger = logging.getLogger(__name__)

_MIN_BUDGET, _STEP = 64, 16
_MAX_CONTEXT_SHARE = 3 / 4  # the rest is for the question and the answer
_OTHER_TOKENS = 48  # a chat template's own, and a question
_SAMPLE_SENTENCES, _SAMPLE_BUDGET = 130, 256  # about 3,000 tokens, all of which are scored
_SENTENCE = (
    "The {} of the {} was first {} in the spring of that year, after a long debate in the town."
)
_WORDS = (
    ("roof", "wall", "gate", "tower", "cellar", "garden"),
    ("mill", "school", "church", "station", "library"),
    ("built", "painted", "measured", "repaired", "sold"),
)
_QUESTION = "When was the roof of the mill first repaired?"


def set_up_skimming(client: EngineClient, settings: Settings) -> None:
    """The scorer is loaded now if a setting asks for skimming, and else when a request does."""
    skimming, scorer = client.input_processor.skimming, shared_scorer(settings)
    if scorer and (settings.skim or settings.skim_model):
        scorer.load_now()
    skimming.scorer = scorer
    if isinstance(settings.skim, timedelta):
        skimming.default_budget = _tokens_within(settings.skim.total_seconds(), client)
    else:
        skimming.default_budget = settings.skim


def _tokens_within(seconds: float, client: EngineClient) -> int:
    """The budget at which a text of 3,000 tokens gets its first token in about that time."""
    renderer, skimming = client.renderer, client.input_processor.skimming
    text = " ".join(
        _SENTENCE.format(*words) for words in islice(product(*_WORDS), _SAMPLE_SENTENCES)
    )
    scoring = _best_seconds(partial(skimming.read, f"{text}\n\n{_QUESTION}", _SAMPLE_BUDGET))
    most = max(1, int(renderer.context * _MAX_CONTEXT_SHARE))
    prefill = partial(_prefill, client, renderer.encode(text))
    fitting = _length_within(seconds - scoring, prefill, most) - _OTHER_TOKENS
    budget = min(most, max(_MIN_BUDGET, fitting // _STEP * _STEP))
    logger.info(
        "skim %g s is %d tokens here, with %.2f s to score a text of 3,000. Set skim to %d for "
        "the same answers after every start.",
        *(seconds, budget, scoring, budget),
    )
    if fitting < budget:
        logger.warning("The first token will take over %g s, even with so few tokens.", seconds)
    return budget


def _length_within(seconds: float, prefill: Callable[[int], None], most: int) -> int:
    """Longer prompts are slower for each token, so the estimate is from one of a similar length."""
    length = min(_MIN_BUDGET, most)
    while True:
        taken = _best_seconds(partial(prefill, length))
        if 2 * taken > seconds or length == most:
            return int(length * seconds / taken)
        length = min(2 * length, most)


def _prefill(client: EngineClient, sample: list[int], length: int) -> None:
    """As a suffix, which is never cached."""
    first, *rest = islice(cycle(sample), length)
    client.run([Request([first], PrefillTask([length - 1]), suffix_token_ids=rest)])


def _best_seconds(work: Callable[[], object]) -> float:
    """Of two runs, since the first pays for page faults."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
