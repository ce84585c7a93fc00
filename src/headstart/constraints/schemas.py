"""Prepares a JSON Schema for llguidance, and finds the keyword at fault when it refuses one."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from pydantic import BaseModel, PydanticUserError

from headstart.constraints.stack import on_deep_stack
from headstart.errors import RequestError

Schema = dict[str, Any]

# One layout, that of json.dumps. Whitespace is then never the model's choice, so it cannot run on,
# and all the text between two values is forced. These replace any options of the schema's own,
# some of which would have llguidance ignore keywords.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_COMBINING = {"allOf", "anyOf", "oneOf"}
_ABOUT_KEYS = {"properties", "patternProperties", "additionalProperties", "required"}
# Without one of these, a complaint about the keywords that rest on it would end too.
_BEARING = {"type", "required", "$ref", "allOf", "anyOf", *_MAPS_OF_SCHEMAS, *_SCHEMAS}

_EXACT_UP_TO = 2**53 - 1  # llguidance holds numbers as doubles
_UPPER_BOUNDS, _LOWER_BOUNDS = {"maximum", "exclusiveMaximum"}, {"minimum", "exclusiveMinimum"}
_NUMERIC = {"const", "enum", "multipleOf", *_UPPER_BOUNDS, *_LOWER_BOUNDS}

_BLAMING_BYTES = 2_000_000  # how much schema text may be compiled in search of a keyword


def prepared(source: object, param: str, title: str = "The JSON Schema") -> str:
    """The schema's text as llguidance should get it. Raises unless all of it can be enforced."""
    try:
        schema = _own_copy(source)
        parts = list(_parts(schema, "#"))
        for _, part in parts:
            _simplify(part)
        fault = _check_counts(parts) or _check_integers(parts) or _blame(schema, parts)
    except RequestError as error:
        raise RequestError(f"{title} cannot be enforced: {error}", param) from None
    except (TypeError, ValueError, RecursionError, PydanticUserError) as error:
        raise RequestError(f"{title} is not a valid JSON object: {error}", param) from None
    if fault:
        raise RequestError(f"{title} cannot be enforced. Change or remove {fault}", param)
    _close_objects([part for _, part in parts])
    return _text(schema)


def _own_copy(source: object) -> Schema:
    if isinstance(source, type) and issubclass(source, BaseModel):
        source = source.model_json_schema()
    schema = json.loads(source if isinstance(source, str) else json.dumps(source, default=dict))
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise TypeError(f"it is of the type {type(schema).__name__}.")
    return schema


def _text(schema: Schema) -> str:
    return json.dumps(schema | {"x-guidance": _LAYOUT}, allow_nan=False)


def _parts(schema: object, path: str) -> Iterator[tuple[str, Schema]]:
    """Every subschema with its path, each before the one that holds it."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _parts(item, f"{path}/{index}")
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _SCHEMAS | _COMBINING:
                yield from _parts(value, f"{path}/{keyword}")
            elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                for name, item in value.items():
                    yield from _parts(item, f"{path}/{keyword}/{name}")
        yield path, schema


def _simplify(part: Schema) -> None:
    """Drops what asks for nothing, and narrows the bounds of 64-bit integers to exact ones."""
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    for keyword, value in part.items():
        if type(value) is int and keyword in _UPPER_BOUNDS:
            part[keyword] = min(value, _EXACT_UP_TO)
        elif type(value) is int and keyword in _LOWER_BOUNDS:
            part[keyword] = max(value, -_EXACT_UP_TO)


def _check_integers(parts: list[tuple[str, Schema]]) -> str | None:
    def inexact(value: object) -> bool:
        if isinstance(value, dict | list):
            return any(map(inexact, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int) and abs(value) > _EXACT_UP_TO

    for path, part in parts:
        for keyword in filter(_NUMERIC.__contains__, part):
            if inexact(part[keyword]):
                return f"{keyword} at {path}: integers beyond {_EXACT_UP_TO} would be rounded."
    return None


def _check_counts(parts: list[tuple[str, Schema]]) -> str | None:
    """llguidance counts a key of the model's own choosing again each time that it is repeated."""
    for path, part in parts:
        least, required = part.get("minProperties"), part.get("required")
        named = len(required) if isinstance(required, list) else 0
        if isinstance(least, int | float) and least > named + 1:
            return f"minProperties at {path}: keys that are not required could repeat."
    return None


def _blame(schema: Schema, parts: list[tuple[str, Schema]]) -> str | None:
    """Takes keywords out of a refused schema, likeliest first, until the complaint changes."""
    complaint = _complaint(schema)
    if not complaint:
        return None
    suspects = [(path, part, keyword) for path, part in parts for keyword in part]
    suspects.sort(key=lambda suspect: (suspect[2] in _BEARING, suspect[2] not in complaint))
    for path, part, keyword in islice(suspects, _BLAMING_BYTES // len(_text(schema))):
        del part[keyword]
        if _complaint(schema) != complaint:
            return f"{keyword} at {path}: {complaint}"
    return f"the cause of this: {complaint}"


def _complaint(schema: Schema) -> str:
    grammar = LLMatcher.grammar_from_json_schema(_text(schema))
    limits = LLParserLimits(verbose_errors=False)
    complaint = on_deep_stack(grammar, lambda: LLMatcher.validate_grammar(grammar, limits=limits))
    return complaint.partition(" Enable 'coerce_one_of'")[0]  # advice that cannot be taken here


def _close_objects(parts: list[Schema]) -> None:
    """Keeps an object that lists its properties to those, or a model may invent keys without end.

    That only narrows what is valid. But where two schemas describe one object, each would shut out
    the other's keys, so such a schema is left as it is.
    """
    for part in parts:
        describers = len(part.keys() & {"$ref", *_COMBINING}) + bool(part.keys() & _ABOUT_KEYS)
        if describers > 1 or (isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1):
            return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if (
            isinstance(listed, dict)
            and listed
            and not part.keys() & {"patternProperties", "minProperties"}
            and isinstance(required, list)
            and all(name in list(listed) for name in required)
        ):
            part.setdefault("additionalProperties", False)
