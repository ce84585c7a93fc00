"""Describes what a pydantic model accepts, where its usual schema says something else."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from headstart.constraints.json_schema.formats import CLOCK, DATE, OFFSET
from headstart.constraints.json_schema.numbers import Number, Numbers
from headstart.errors import RequestError

_Limits = list[tuple[str, Number]]
_Describe = Callable[[Any], JsonSchemaValue]

_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_AS_KEYS = "x-as-keys"  # the strings that an enum of numbers accepts as keys


class AsValidated(GenerateJsonSchema):
    """A schema generator whose schemas allow only what the model's validation accepts."""

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        return _as_list(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> JsonSchemaValue:
        return _as_list(super().frozenset_schema(schema))

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(CLOCK, schema)

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(f"{DATE}[T ]{CLOCK}", schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """A number or a string, each within the same limits."""
        given = [(keyword, schema[n]) for n, keyword in _KEYWORDS.items() if n in schema]
        given = [(keyword, value) for keyword, value in given if value is not None]
        branches = []
        for digits in _digit_limits(schema.get("max_digits"), schema.get("decimal_places")):
            limits = [*given, *digits]
            number = [{keyword: float(value)} for keyword, value in limits]
            branches += [{"type": "number", "allOf": number}, _in_a_string(limits)]
        if (places := schema.get("decimal_places")) and places == schema.get("max_digits"):
            zero = {"pattern": rf"^0\.0{{1,{places}}}$"}
            branches.append({"allOf": [_in_a_string(given), zero]})
        return {"anyOf": branches}

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().enum_schema(schema)
        if schema.get("sub_type") in ("int", "float"):
            described[_AS_KEYS] = [str(value) for value in described["enum"]]
        return described

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        return self._with_keys(super().dict_schema, schema)

    def ordered_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return self._with_keys(super().ordered_dict_schema, schema)

    def frozendict_schema(self, schema: Any) -> JsonSchemaValue:
        return self._with_keys(super().frozendict_schema, schema)

    def counter_schema(self, schema: Any) -> JsonSchemaValue:
        return self._with_keys(super().counter_schema, schema)

    def _with_keys(self, describe: _Describe, schema: Any) -> JsonSchemaValue:
        """The usual schema allows any key, unless the keys are strings without a pattern."""
        described = describe({name: each for name, each in schema.items() if name != "keys_schema"})
        if "keys_schema" in schema:
            if (key := self._as_key(self.generate_inner(schema["keys_schema"]))) is None:
                raise RequestError(
                    "A dict has keys that pydantic cannot read from JSON. Use strings, numbers, "
                    "booleans, a Literal of strings, a StrEnum or an IntEnum."
                )
            described["propertyNames"] = key
        return described

    def _as_key(self, value: JsonSchemaValue) -> JsonSchemaValue | None:
        """The strings that pydantic reads as such a value. None if there are none."""
        if "$ref" in value:
            value = self.resolve_ref_schema(value)
        if "anyOf" in value:
            keys = [key for key in map(self._as_key, value["anyOf"]) if key is not None]
            return {"anyOf": keys} if keys else None
        if "enum" in value or "const" in value:
            listed = value.get(_AS_KEYS) or value.get("enum") or [value.get("const")]
            names = [name for name in listed if isinstance(name, str)]
            return {"enum": names} if names else None
        match value.get("type"):
            case "integer" | "number" as kind:
                parts = [value, *value.get("allOf", ())]
                limits = [(k, part[k]) for part in parts for k in _KEYWORDS.values() if k in part]
                key = _in_a_string(limits, is_integer=kind == "integer")
                return key if "allOf" in key else None
            case "boolean":
                return {"enum": ["true", "false"]}
            case "string" | None:
                return value
        return None


def _as_list(described: JsonSchemaValue) -> JsonSchemaValue:
    """pydantic drops the repeats, and only then counts the items."""
    if described.get("minItems", 0) > 1:
        raise RequestError(
            "A set has a min_length above 1, but its items could repeat. Use a list, or remove "
            "min_length."
        )
    return described | {"uniqueItems": False}


def _with_offset(pattern: str, schema: Any) -> JsonSchemaValue:
    """The formats `time` and `date-time` would have the model make up a time zone."""
    offsets = {None: f"{OFFSET}?", "naive": ""}
    offset = offsets.get(schema.get("tz_constraint"), OFFSET)
    return {"type": "string", "pattern": f"^{pattern}{offset}$"}


def _digit_limits(digits: int | None, places: int | None) -> Iterator[_Limits]:
    """A Decimal has few enough digits if it is within any one of these."""
    if digits is None:
        yield [] if places is None else [("multipleOf", Decimal(10) ** -places)]
        return
    for after in range(digits + 1) if places is None else [min(places, digits)]:
        step, bound = ("multipleOf", Decimal(10) ** -after), Decimal(10) ** (digits - after)
        # To pydantic, 0 has a digit before the point, and 0.5 has none.
        zero = Decimal(0)
        for low, high in [(-bound, bound)] if after < digits else [(-bound, zero), (zero, bound)]:
            yield [step, ("exclusiveMinimum", low), ("exclusiveMaximum", high)]


def _in_a_string(limits: _Limits, *, is_integer: bool = False) -> JsonSchemaValue:
    """Allows no value if no number is within the limits, or if no regex can check them."""
    try:
        patterns = Numbers.satisfying(limits, is_integer=is_integer).patterns()
    except ValueError:
        patterns = None
    if patterns is None:
        return {"not": {}}
    return {"type": "string", "allOf": [{"pattern": f"^(?:{each})$"} for each in patterns]}
