"""The forms in which a caller may give a schema."""

import json

from pydantic import BaseModel

from headstart.constraints.json_schema.pydantic_models import AsValidated


class Loose:
    """A schema that is not strict: a keyword that cannot be enforced is logged, and not refused."""

    def __init__(self, schema: object) -> None:
        self.schema = schema


def as_text(source: object) -> str:
    if isinstance(source, type) and issubclass(source, BaseModel):
        source = source.model_json_schema(schema_generator=AsValidated)
    return source if isinstance(source, str) else json.dumps(source, default=dict)
