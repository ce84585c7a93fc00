"""Reads a configuration key by key, so that each one either takes effect or is reported."""

import json
import logging
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from headstart.errors import SettingsError
from headstart.settings import Given
from headstart.validation import near_miss

logger = logging.getLogger(__name__)

# Keys that custom handlers commonly read, to choose the model or how it generates.
_CHANGE_ANSWERS = """
    model_id model_dir checkpoint checkpoint_dir checkpoint_path ckpt_dir adapter* lora* peft*
    chat_template* system_prompt prompt_template stop stop_* eos_token_id num_beams do_sample
    temperature top_p top_k min_p typical_p *_penalty no_repeat_ngram_size bad_words* logit_bias
    max_new_tokens min_new_tokens min_length guided_* response_format
"""


def from_json(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has {repeated[0]!r} twice, so merge the two")
    return dict(pairs)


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
    """A flat configuration. It tracks the keys that are read, for `check_unused`."""

    def __init__(self, values: Mapping[str, Given]) -> None:
        self._values = {key: given for key, given in values.items() if given.value != ""}
        self._asked: set[str] = set()

    def __contains__(self, pattern: str) -> bool:
        return any(fnmatchcase(key, pattern) for key in self._values)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value, validated by pydantic as the type `kind`. So "4" passes for 4."""
        found = self.given(key, kind)
        return default if found is None else found.value

    def peek(self, key: str, kind: Any) -> Any:
        """Like `get`, but the key still counts as unused. For values that are only echoed."""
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
            if " #" in str(found.value):  # a properties file has no comments after a value
                problem += ". Put a comment on a line of its own"
            raise SettingsError(
                f"{found.origin} is {reprlib.repr(found.value)}. {problem}."
            ) from None

    def under(self, prefix: str) -> list[str]:
        """The rest of each key that starts with `prefix`."""
        return [key.removeprefix(prefix) for key in self._values if key.startswith(prefix)]

    def refuse(self, prefix: str, patterns: str) -> None:
        """Raise if one of these keys is on. They change answers in ways that we cannot honour."""
        for name in self.under(prefix):
            if _matches(name, patterns.split()):
                self._asked.add(prefix + name)
                _refuse_unless_off(self._values[prefix + name])

    def refuse_near_misses(self, critical: frozenset[str]) -> None:
        """Raise for a misspelt `critical` key, since ignoring it would change the answers."""
        for key, given in self._values.items():
            if key in critical:
                continue
            # A nested key's parent may be the one that is misspelt.
            for name in (key, ".".join(key.split(".")[:2])):
                if (meant := near_miss(name, critical)) and _ends_like(name, meant):
                    raise SettingsError(f"{given.origin} is not a known key. Write {meant}.")

    def check_unused(self, location: object, harmless: str, critical: Collection[str] = ()) -> None:
        """Log the keys that nothing read. `harmless` has patterns for those that have no effect.

        An unknown key is refused if it looks like a misplaced `critical` one, or would change
        answers. Otherwise it gets a warning.
        """
        patterns, ignored = harmless.split(), []
        known = self._asked | {pattern.rstrip(".*") for pattern in patterns}
        for key, given in self._values.items():
            if key in self._asked:
                continue
            if _matches(key, patterns):
                ignored.append(key)
            elif meant := next((each for each in sorted(critical) if _ends_like(key, each)), None):
                raise SettingsError(f"{given.origin} is not a known key. Write {meant}.")
            elif critical and _matches(key.rpartition(".")[2], _CHANGE_ANSWERS.split()):
                _refuse_unless_off(given)
            else:
                warn_of_unknown(given.origin, key, known)
        if ignored:
            logger.info("These keys of %s have no meaning here: %s", location, ", ".join(ignored))


def warn_of_unknown(origin: str, key: str, known: Collection[str]) -> None:
    nearest = get_close_matches(key[:200], sorted(known), n=1, cutoff=0)[0]
    logger.warning("%s is not a known key, and is ignored. The nearest is %s.", origin, nearest)


def _refuse_unless_off(given: Given) -> None:
    if str(given.value).lower() not in ("false", "none", "auto"):
        raise SettingsError(
            f"{given.origin} would change the answers, and is not supported. Remove it, and make "
            "the change in the checkpoint's files or in each request."
        )


def _ends_like(key: str, other: str) -> bool:
    return bool(near_miss(key.rpartition(".")[2], frozenset([other.rpartition(".")[2]])))


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
