"""Checks a request's options against a pydantic model, in words that a caller can act on."""

import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from headstart.errors import RequestError

Model = TypeVar("Model", bound=BaseModel)


def checked(model: type[Model], options: Mapping[str, object]) -> Model:
    """An option that is None takes its default."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        raise cause
    name, *inside = map(str, problem["loc"])
    if problem["type"] == "extra_forbidden" and not inside:
        (nearest,) = get_close_matches(name, model.model_fields, n=1, cutoff=0)
        raise RequestError(f"{name} is no option here. The nearest is {nearest}.", name)
    part = f"At {'.'.join(inside)}: " if inside else ""
    raise RequestError(f"{name} is {reprlib.repr(given.get(name))}. {part}{problem['msg']}.", name)


_Item = TypeVar("_Item")
# A list that stops at its first bad item. Describing every one of 100,000 would take seconds.
Items = Annotated[list[_Item], Field(fail_fast=True)]
