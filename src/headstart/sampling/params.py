"""What a request may ask of generation. Every API validates through here."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from headstart.checkpoint import files
from headstart.errors import ModelError, RequestError


class SamplingOptions(TypedDict, total=False):
    """SamplingParams as keyword arguments. None asks for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: NonNegativeInt | None = None  # None: until an end token or the end of the context
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    ignore_eos: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None  # how many alternatives to report

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_string(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else stop

    def updated(self, options: Mapping[str, object]) -> Self:
        """These parameters, overridden by the options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        try:
            return self.model_validate(dict(self) | given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            message = f"{name} is {given[name]!r}. {problem['msg']}."
            if problem["type"] == "extra_forbidden":
                message = f"{name} is no option. Use: {', '.join(type(self).model_fields)}."
            raise RequestError(message, name) from None


def read_defaults(folder: Path) -> SamplingParams:
    """How the checkpoint's publisher recommends sampling from it."""
    path = folder / files.GENERATION_CONFIG
    stored = files.read_json(path, optional=True)
    options = {name: stored.get(name) for name in ("temperature", "top_k", "top_p")}
    if stored.get("do_sample") is False:
        options["temperature"] = 0
    try:
        return SamplingParams().updated(options)
    except RequestError as error:
        raise ModelError(f"{path} is invalid: {error}") from None
