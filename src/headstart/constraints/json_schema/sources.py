"""The forms in which a caller may give a schema: text, a mapping or a pydantic model."""

import json

from pydantic import BaseModel, PydanticUserError

from headstart.constraints.json_schema.pydantic_models import AsValidated
from headstart.constraints.spec import Schema
from headstart.errors import RequestError


class Loose:
    """A schema that is not strict: a keyword that cannot be enforced is logged, and not refused."""

    def __init__(self, schema: object) -> None:
        self.schema = schema


def serialize(source: object, param: str, title: str = "The JSON Schema") -> Schema:
    if isinstance(source, Schema):
        return source
    if isinstance(source, Loose):
        return serialize(source.schema, param, title)._replace(strict=False)
    try:
        if isinstance(source, type) and issubclass(source, BaseModel):
            source = source.model_json_schema(schema_generator=AsValidated)
        return Schema(source if isinstance(source, str) else json.dumps(source, default=dict))
    except RequestError as error:
        raise RequestError(f"{title} cannot be enforced. {error}", param) from None
    except (TypeError, ValueError, RecursionError, PydanticUserError) as error:
        raise RequestError(f"{title} is not a valid JSON object: {error}", param) from None
