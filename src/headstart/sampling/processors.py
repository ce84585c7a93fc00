"""What changes logits before a token is drawn: bias, penalties and the caller's own functions.

A processor gets the prompt and the answer so far, and may change the logits in place.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from headstart.errors import EngineError
from headstart.sampling.params import Logits, SamplingParams

Processor = Callable[[list[int], Logits], Logits]


def processors_for(params: SamplingParams, prompt: list[int]) -> list[Processor]:
    processors: list[Processor] = []
    if params.allowed_token_ids:
        processors.append(_allow_only(params.allowed_token_ids))
    if params.logit_bias:
        processors.append(_add_bias(params.logit_bias))
    if params.repetition_penalty != 1:
        processors.append(_penalize_repetition(params.repetition_penalty))
    if params.presence_penalty or params.frequency_penalty:
        processors.append(_penalize_counts(params, len(prompt)))
    return processors + [_Guarded(each) for each in params.logits_processors]


def put_off_ending(end_tokens: Collection[int], length: int) -> Processor:
    """Below `length` tokens, an end token is drawn only if a constraint leaves no other."""
    ids = np.fromiter(end_tokens, np.intp)

    def process(tokens: list[int], logits: Logits) -> Logits:
        if len(tokens) < length:
            logits[ids] = np.minimum(logits[ids], np.finfo(np.float32).min)
        return logits

    return process


def _allow_only(allowed: Collection[int]) -> Processor:
    ids = np.fromiter(allowed, np.intp)

    def process(_: list[int], logits: Logits) -> Logits:
        kept = logits[ids]
        logits.fill(-np.inf)
        logits[ids] = kept
        return logits

    return process


def _add_bias(bias: Mapping[int, float]) -> Processor:
    ids, amounts = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def process(_: list[int], logits: Logits) -> Logits:
        logits[ids] += amounts
        return logits

    return process


def _penalize_repetition(penalty: float) -> Processor:
    """Counts the prompt too, as transformers does."""
    ids = np.empty(0, np.intp)  # an id that occurs twice is given the same value twice

    def process(tokens: list[int], logits: Logits) -> Logits:
        nonlocal ids
        ids = np.append(ids, np.array(tokens[len(ids) :], np.intp))
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        return logits

    return process


def _penalize_counts(params: SamplingParams, prompt_tokens: int) -> Processor:
    """Counts only the answer, as OpenAI does."""
    counts: Counter[int] = Counter()

    def process(tokens: list[int], logits: Logits) -> Logits:
        counts.update(tokens[prompt_tokens + counts.total() :])
        ids, times = np.fromiter(counts, np.intp), np.fromiter(counts.values(), np.float32)
        logits[ids] -= params.presence_penalty + params.frequency_penalty * times
        return logits

    return process


class _Guarded:
    """A caller's processor, which can harm no request but its own. A class is instantiated."""

    def __init__(self, processor: Callable[..., Any]) -> None:
        self._name = getattr(processor, "__name__", type(processor).__name__)
        self._process = self._call(processor) if inspect.isclass(processor) else processor

    def __call__(self, tokens: list[int], logits: Logits) -> Logits:
        returned = self._call(self._process, tokens.copy(), logits)
        try:  # a copy, since later processors write to it
            result = np.array(returned, np.float32)
        except (TypeError, ValueError):
            result = np.empty(0, np.float32)
        if result.shape != logits.shape or not result.max() < np.inf:
            raise EngineError(
                f"The logits processor {self._name} must return {len(logits)} numbers, "
                "none of them NaN or plus infinity."
            )
        return result

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:  # even SystemExit, which would end the engine's thread
            raise EngineError(
                f"The logits processor {self._name} raised {type(error).__name__}."
            ) from error
