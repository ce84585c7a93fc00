"""How a model is loaded and run. Arguments and flags beat `HEADSTART_*` variables."""

import logging
import os
from difflib import get_close_matches
from typing import Annotated, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from headstart.errors import SettingsError

logger = logging.getLogger(__name__)

Dtype = Literal["int8", "bf16", "fp16", "fp32"]

_PREFIX = "HEADSTART_"
_SERVER_VARIABLES = ("HEADSTART_HOST", "HEADSTART_PORT")


class SettingsOptions(TypedDict, total=False):
    """Settings as keyword arguments. None defers to a HEADSTART_* variable or the default."""

    dtype: Dtype | None
    kv_dtype: Dtype | None
    threads: int | None
    context: int | None
    kv_tokens: int | None
    prefix_cache: bool | None
    speculation: bool | None


class Settings(BaseModel):
    """None leaves a choice to the model or the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dtype: Dtype = "int8"
    kv_dtype: Dtype | None = None
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    context: PositiveInt | None = None
    kv_tokens: Annotated[int, Field(gt=0, lt=2**30)] | None = None
    prefix_cache: bool = True
    speculation: bool = True
    isa: str | None = None

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """Take each setting from `given` unless it is None there, and else from the environment."""
        known = SettingsOptions.__annotations__
        if unknown := sorted(given.keys() - known):
            raise SettingsError(f"{unknown[0]} is no setting. Use: {', '.join(known)}.")
        variables = {_PREFIX + name.upper(): name for name in cls.model_fields}
        _warn_of_unknown_variables([*variables, *_SERVER_VARIABLES])
        values: dict[str, object] = {
            name: os.environ[key] for key, name in variables.items() if os.environ.get(key)
        }
        values |= {name: value for name, value in given.items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            source = name if given.get(name) is not None else _PREFIX + name.upper()
            raise SettingsError(f"{source} is {problem['input']!r}. {problem['msg']}.") from None


def _warn_of_unknown_variables(known: list[str]) -> None:
    for key in os.environ:
        if key.startswith(_PREFIX) and key not in known:
            nearest = get_close_matches(key, known, n=1, cutoff=0)[0]
            logger.warning("%s is not a setting and is ignored. The nearest is %s.", key, nearest)
