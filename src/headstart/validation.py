"""Validates a request's options, and suggests the right name for a misspelt one."""

import re
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from headstart.errors import RequestError

Model = TypeVar("Model", bound=BaseModel)

# Among shorter names, one letter is the difference between two words: `mode` and `model`.
_MIN_TYPO_LENGTH, _MAX_NAME = 6, 100


def checked(model: type[Model], options: Mapping[str, object]) -> Model:
    """Validate as `model`, or raise a RequestError. An option that is None takes its default."""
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
        raise RequestError(f"{name} is not an option here. The nearest is {nearest}.", name)
    part = f"At {'.'.join(inside)}: " if inside else ""
    raise RequestError(f"{name} is {reprlib.repr(given.get(name))}. {part}{problem['msg']}.", name)


def near_miss(name: str, known: frozenset[str]) -> str | None:
    """The known name that `name` was meant to be, if there is one.

    They may differ in case, separators and a plural s. Long names may also differ by one letter
    that is missing, added, wrong or out of place.
    """
    if len(name) > _MAX_NAME:
        return None
    by_form = _by_form(known)
    return next((by_form[form] for form in _forms(name) if form in by_form), None)


@cache
def _by_form(known: frozenset[str]) -> dict[str, str]:
    names = sorted(known)
    shortened = {form: name for name in names for form in _forms(name)}
    return shortened | {_forms(name)[0]: name for name in names}


def _forms(name: str) -> list[str]:
    """Its letters, then those with one left out. Names one typo apart have a form in common."""
    letters = re.sub(r"[\W_]", "", name.casefold())
    forms = [letters, letters.removesuffix("s")]
    if len(letters) >= _MIN_TYPO_LENGTH:
        forms += [letters[:at] + letters[at + 1 :] for at in range(len(letters))]
    return forms


_Item = TypeVar("_Item")
# A list that stops at its first bad item. Describing every one of 100,000 would take seconds.
Items = Annotated[list[_Item], Field(fail_fast=True)]
