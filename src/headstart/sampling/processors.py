"""What changes logits before a token is drawn: bias, penalties, bans and the caller's functions.

A processor gets the prompt and the output so far, and may change the logits in place.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headstart.errors import EngineError
from headstart.sampling.params import Logits, SamplingParams

Processor = Callable[[list[int], Logits], Logits]

# A banned token is still drawn if a constraint or allowed_token_ids leaves no other.
_BANNED = np.finfo(np.float32).min


def stateless_processors(params: SamplingParams) -> list[Processor]:
    """Those that any number of outputs can share. They come first."""
    processors = [_allow_only(params.allowed_token_ids)] if params.allowed_token_ids else []
    return [*processors, _add_bias(params.logit_bias)] if params.logit_bias else processors


def stateful_processors(params: SamplingParams, num_prompt_tokens: int) -> list[Processor]:
    """Those of which each output needs its own."""
    processors: list[Processor] = []
    if params.repetition_penalty != 1:
        processors.append(_penalize_repetition(params.repetition_penalty))
    if params.presence_penalty or params.frequency_penalty:
        processors.append(_penalize_counts(params, num_prompt_tokens))
    return processors + [_Guarded(each) for each in params.logits_processors]


class Sequences:
    """Sequences of tokens, each with a number, looked up by all their tokens except the last."""

    def __init__(self, numbers: Mapping[tuple[int, ...], float], vocab_size: int) -> None:
        by_start: defaultdict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, number in numbers.items():
            if 0 <= sequence[-1] < vocab_size:  # no other token can be drawn
                by_start[sequence[:-1]][sequence[-1]] = number
        self._lengths = sorted({len(start) for start in by_start})
        self._by_start = {
            start: (np.fromiter(ends, np.intp), np.fromiter(ends.values(), np.float32))
            for start, ends in by_start.items()
        }

    def __bool__(self) -> bool:
        return bool(self._by_start)

    def after(self, tokens: list[int]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
        """The tokens that would complete a sequence, and the numbers of those sequences."""
        for length in self._lengths:
            start = tuple(tokens[len(tokens) - length :])
            if len(start) == length and start in self._by_start:
                yield self._by_start[start]


def bias_sequences(sequences: Sequences) -> Processor:
    def process(tokens: list[int], logits: Logits) -> Logits:
        for ids, amounts in sequences.after(tokens):
            logits[ids] += amounts
        return logits

    return process


def ban_sequences(sequences: Sequences) -> Processor:
    def process(tokens: list[int], logits: Logits) -> Logits:
        for ids, _ in sequences.after(tokens):
            _ban(logits, ids)
        return logits

    return process


def ban_until(ids: NDArray[np.intp], length: int) -> Processor:
    """Bans these tokens until the prompt and the output have `length` tokens together."""

    def process(tokens: list[int], logits: Logits) -> Logits:
        if len(tokens) < length:
            _ban(logits, ids)
        return logits

    return process


def ban_repeated_ngrams(size: int) -> Processor:
    """Counts the prompt too, as transformers does."""
    followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
    indexed = 0  # the number of n-grams in there

    def process(tokens: list[int], logits: Logits) -> Logits:
        nonlocal indexed
        while indexed + size <= len(tokens):
            *start, last = tokens[indexed : indexed + size]
            followers[tuple(start)].add(last)
            indexed += 1
        _ban(logits, np.fromiter(followers.get(tuple(tokens[indexed:]), ()), np.intp))
        return logits

    return process


def _ban(logits: Logits, ids: NDArray[np.intp]) -> None:
    logits[ids] = np.minimum(logits[ids], _BANNED)


def _allow_only(allowed: Collection[int]) -> Processor:
    ids = np.unique(np.fromiter(allowed, np.intp))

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
    """Counts only the output, as OpenAI does."""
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
