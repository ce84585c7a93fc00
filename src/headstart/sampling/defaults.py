"""How a checkpoint asks to be decoded, read from its generation config as transformers reads it."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError, RequestError
from headstart.sampling import processors
from headstart.sampling.compiled import CompiledParams
from headstart.sampling.params import SamplingParams
from headstart.sampling.processors import Processor, Sequences
from headstart.validation import checked

logger = logging.getLogger(__name__)

# Keys that are the defaults of a request's options, and the names of those options.
_OPTIONS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
}
# Keys that change what transformers generates and are not implemented, each with a value that
# turns it off, as null does.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "constraints": [],
    "force_words_ids": [],
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "max_time": None,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_IF_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": 0}

# The default of transformers 4, which many files hold without anyone having chosen it.
_UNCHOSEN_MAX_LENGTH = 20

_Tokens = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class _Rules(BaseModel):
    """The keys that no option of a request stands for directly."""

    do_sample: bool | None = None
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt = _UNCHOSEN_MAX_LENGTH  # like min_length, it counts the prompt too
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Tokens] = []
    sequence_bias: list[tuple[_Tokens, FiniteFloat]] = []
    no_repeat_ngram_size: NonNegativeInt = 0


class Defaults:
    """A checkpoint's generation config, as the defaults and extra rules of every request."""

    def __init__(self, stored: Mapping[str, Any] | None = None, vocab_size: int = 0) -> None:
        stored = stored or {}
        self._rules = rules = checked(_Rules, stored)
        options = {option: stored.get(key) for key, option in _OPTIONS.items()}
        if rules.do_sample is False:
            options["temperature"] = 0
        self._params = checked(SamplingParams, options)

        ends = rules.eos_token_id if isinstance(rules.eos_token_id, list) else [rules.eos_token_id]
        banned = {*rules.bad_words_ids} - {(end,) for end in ends}
        banned |= {(token,) for token in rules.suppress_tokens}
        self._banned = Sequences(dict.fromkeys(banned, 0), vocab_size)
        self._biased = Sequences(dict(rules.sequence_bias), vocab_size)
        first = (token for token in rules.begin_suppress_tokens if 0 <= token < vocab_size)
        self._banned_first = np.fromiter(first, np.intp)

    def updated(self, options: Mapping[str, object]) -> SamplingParams:
        """A request's parameters. With ignore_eos, the checkpoint's stop strings are off too."""
        params = self._params.updated(options)
        if params.ignore_eos and options.get("stop") is None:
            return params.model_copy(update={"stop": ()})
        return params

    def final_length(self, params: SamplingParams, prompt_tokens: int, context: int) -> int:
        """How many tokens the prompt and its answer may come to."""
        rules, limit = self._rules, context
        if params.max_tokens is not None:
            limit = prompt_tokens + params.max_tokens
        elif rules.max_new_tokens:
            limit = prompt_tokens + rules.max_new_tokens
        elif rules.max_length != _UNCHOSEN_MAX_LENGTH and prompt_tokens < rules.max_length:
            limit = rules.max_length
        return min(max(limit, prompt_tokens + params.min_tokens), context)

    def processors(self, compiled: CompiledParams, prompt_tokens: int) -> list[Processor]:
        """The checkpoint's and the request's. As in transformers, biases precede penalties."""
        rules, params = self._rules, compiled.params
        chosen = [processors.bias_sequences(self._biased)] if self._biased else []
        chosen += compiled.processors + processors.stateful_processors(params, prompt_tokens)
        if self._banned:
            chosen.append(processors.ban_sequences(self._banned))
        if self._banned_first.size:
            chosen.append(processors.ban_until(self._banned_first, prompt_tokens + 1))
        if rules.no_repeat_ngram_size:
            chosen.append(processors.ban_repeated_ngrams(rules.no_repeat_ngram_size))

        given = "min_tokens" in params.model_fields_set
        new_tokens = params.min_tokens if given else rules.min_new_tokens
        min_length = rules.min_length if new_tokens is None else prompt_tokens + new_tokens
        if min_length > prompt_tokens:
            chosen.append(processors.ban_until(compiled.end_token_array, min_length))
        return chosen


def read_defaults(found: Files, vocab_size: int) -> Defaults:
    path, stored = _generation_config(found)
    try:
        return Defaults(stored, vocab_size)
    except RequestError as error:
        key = next((key for key, option in _OPTIONS.items() if option == error.param), error.param)
        raise ModelError(f"{path} has an invalid {key}: {error}") from None


def check_supported(found: Files, *, compiled: bool = False) -> None:
    """A compiled artifact gets only a warning, since its files cannot be edited."""
    path, stored = _generation_config(found)
    by_mode = _UNSUPPORTED_IF_SAMPLING if stored.get("do_sample") else _UNSUPPORTED_IF_GREEDY
    neutral = {**_UNSUPPORTED, **by_mode}
    if keys := [key for key, off in neutral.items() if stored.get(key) not in (None, off)]:
        problem = f"{path} sets {' and '.join(keys)}, which Headstart does not implement."
        if not compiled:
            raise ModelError(f"{problem} To decode without that, remove it from the file.")
        logger.warning("%s Answers will differ from those of transformers.", problem)


def _generation_config(found: Files) -> tuple[str, dict[str, Any]]:
    """Older checkpoints keep these keys in config.json. The two files are never merged."""
    name = files.GENERATION_CONFIG if files.GENERATION_CONFIG in found else files.CONFIG
    return found.where(name), found.json(name)
