"""What a request may ask of generation. Every API validates through here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from headstart.errors import RequestError
from headstart.validation import checked

Logits = NDArray[np.float32]
LogitsProcessor = Callable[[list[int], Logits], ArrayLike]
JsonSchema = Mapping[str, Any] | str | type[BaseModel]


def _as_budget(given: object) -> object:
    if given is True or (isinstance(given, str) and not given.isdecimal()):
        raise RequestError(
            "skim is the number of tokens to read, such as 200, or 0 to read everything. A time "
            "can only be given when the model is loaded, as --skim 1s.",
            "skim",
        )
    return given


Budget = Annotated[int, Field(ge=0, lt=2**30), BeforeValidator(_as_budget)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Text = Annotated[str, Field(min_length=1)]

_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


class SamplingOptions(TypedDict, total=False):
    """SamplingParams as keyword arguments. None asks for the default."""

    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    skim: int | None
    cache_salt: str | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    logits_processors: Sequence[LogitsProcessor | type[LogitsProcessor]] | None
    json_schema: JsonSchema | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None


class SamplingParams(BaseModel):
    """A request's options, checked. docs/usage.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    add_special_tokens: bool | None = None  # None: for text, but not for a conversation
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1: to fit the context
    skim: Budget | None = None  # None: the model's default
    cache_salt: str = ""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: int | None = None

    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Mapping[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    allowed_token_ids: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    logits_processors: Annotated[tuple[Callable[..., Any], ...], Field(max_length=64)] = ()

    json_schema: object = None  # checked as it is compiled
    regex: _Text | None = None
    choices: Annotated[tuple[_Text, ...], Field(min_length=1)] | None = None
    grammar: _Text | None = None

    max_tokens: NonNegativeInt | None = None  # None: until an end token or the end of the context
    min_tokens: NonNegativeInt = 0
    stop: Annotated[tuple[Annotated[_Text, Field(max_length=1024)], ...], Field(max_length=64)] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None

    @property
    def constraints(self) -> list[str]:
        """The names of those that are set."""
        return [name for name in _CONSTRAINTS if getattr(self, name) is not None]

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_string(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("seed")
    @classmethod
    def _allow_random_seed(cls, seed: int | None) -> int | None:
        """Clients of vLLM and llama.cpp send -1 to ask for a random one."""
        return None if seed == -1 else seed

    def check_lengths(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, but max_tokens is {self.max_tokens}. "
                "Lower the first, or raise the second.",
                "min_tokens",
            )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        self.check_lengths()
        if len(given := self.constraints) > 1:
            raise RequestError(f"Give one constraint, not {' and '.join(given)}.", given[1])
        return self

    def updated(self, options: Mapping[str, object]) -> Self:
        """These parameters, overridden by the options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        return checked(type(self), self.model_dump(exclude_unset=True) | given)
