"""Reads a configuration key by key, so that each one either takes effect or is reported."""

import json
import logging
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from headstart.errors import SettingsError
from headstart.settings import Given

logger = logging.getLogger(__name__)


def from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _printable(text: str) -> str:
    if not text.isprintable() or len(text) > 1000:
        raise ValueError("it should be one short line")
    return text


Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
Text = Annotated[
    str,
    BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v),
    AfterValidator(_printable),
]
JsonObject = Annotated[dict[str, Any], BeforeValidator(from_json)]


class Keys:
    def __init__(self, values: Mapping[str, Given]) -> None:
        self._values = {key: given for key, given in values.items() if given.value != ""}
        self._asked: set[str] = set()

    def __contains__(self, pattern: str) -> bool:
        return any(fnmatchcase(key, pattern) for key in self._values)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value as `kind`, a type that pydantic knows, which takes "4" for 4."""
        found = self.given(key, kind)
        return default if found is None else found.value

    def peek(self, key: str, kind: Any) -> Any:
        """For a key that is only ever repeated back, and so is still reported as idle."""
        value = self.get(key, kind)
        self._asked.remove(key)
        return value

    def given(self, key: str, kind: Any) -> Given | None:
        self._asked.add(key)
        if (found := self._values.get(key)) is None:
            return None
        try:
            return found._replace(value=TypeAdapter(kind).validate_python(found.value))
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise SettingsError(
                f"{found.origin} is {reprlib.repr(found.value)}. {problem}."
            ) from None

    def report(self, place: object, idle: str) -> None:
        """Name the keys that nothing asked for. `idle` has patterns for the old server's own."""
        patterns, ignored = idle.split(), []
        for key, given in self._values.items():
            if key in self._asked:
                continue
            if any(fnmatchcase(key, pattern) for pattern in patterns):
                ignored.append(key)
            else:
                known = sorted(self._asked | {pattern.rstrip(".*") for pattern in patterns})
                nearest = get_close_matches(key[:200], known, n=1, cutoff=0)[0]
                logger.warning(
                    "%s is not a known key, and is ignored. The nearest is %s.",
                    given.origin,
                    nearest,
                )
        if ignored:
            logger.info("These keys of %s have no meaning here: %s", place, ", ".join(ignored))
