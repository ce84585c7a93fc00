"""The forms in which a caller may give a schema."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from headstart.constraints.json_schema.formats import CLOCK, DATE, OFFSET


class Loose:
    """A schema that is not strict: a keyword that cannot be enforced is logged, and not refused."""

    def __init__(self, schema: object) -> None:
        self.schema = schema


def as_text(source: object) -> str:
    if isinstance(source, type) and issubclass(source, BaseModel):
        source = source.model_json_schema(schema_generator=_AsValidated)
    return source if isinstance(source, str) else json.dumps(source, default=dict)


class _AsValidated(GenerateJsonSchema):
    """Describes what a pydantic model accepts, where its usual schema says something else."""

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        return super().set_schema(schema) | {"uniqueItems": False}  # pydantic drops the repeats

    def frozenset_schema(self, schema: Any) -> JsonSchemaValue:
        return super().frozenset_schema(schema) | {"uniqueItems": False}

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(CLOCK, schema)

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(f"{DATE}[T ]{CLOCK}", schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().decimal_schema(schema)
        for branch in described.get("anyOf", ()):
            if branch.get("type") == "string":
                branch.setdefault("pattern", r"^[+-]?\d+(\.\d+)?$")
        return described


def _with_offset(pattern: str, schema: Any) -> JsonSchemaValue:
    """The formats `time` and `date-time` would have the model make up a time zone."""
    offsets = {None: f"{OFFSET}?", "naive": ""}
    offset = offsets.get(schema.get("tz_constraint"), OFFSET)
    return {"type": "string", "pattern": f"^{pattern}{offset}$"}
