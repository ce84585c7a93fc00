"""KServe's two envelopes. Each instance in one is a prediction of its own, and none streams."""

import base64
import json
import uuid
from typing import Any, Literal, Protocol

from pydantic import Field

from headstart.errors import RequestError
from headstart.server.protocols.fields import Fields
from headstart.server.protocols.handlers.base import Extras, Json, PayloadError, parse_json, parsed
from headstart.server.served_model import ServedModel
from headstart.validation import Items


class Envelope(Protocol):
    """A parsed request, which can wrap the predictions for its instances in a reply."""

    @property
    def instances(self) -> list[Any]: ...

    def reply(self, served: ServedModel, predictions: list[Any]) -> Json: ...


class _EnvelopeFields(Fields):
    """The fields around an instance. No handler sees them, so they can hold only metadata."""

    @classmethod
    def remedy_for(cls, name: str) -> str | None:
        remedy = "Options belong in each instance, which is then a JSON object as for /predictions."
        return remedy if name in Extras.model_fields else None


class _V1(_EnvelopeFields):
    instances: list[Any]

    def reply(self, served: ServedModel, predictions: list[Any]) -> Json:
        return {"predictions": predictions}


class _Input(_EnvelopeFields):
    name: str = "input-0"
    datatype: Literal["BYTES"] = "BYTES"
    data: Items[str] | str
    shape: Any = None


class _V2(_EnvelopeFields):
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    inputs: Items[_Input] = Field(min_length=1)
    outputs: Any = None  # each input has one output, and all are sent

    @property
    def instances(self) -> list[Any]:
        return [text for each in self.inputs for text in _texts(each)]

    def reply(self, served: ServedModel, predictions: list[Any]) -> Json:
        texts = (each if isinstance(each, str) else json.dumps(each) for each in predictions)
        outputs = [
            {
                "name": each.name,
                "shape": [len(_texts(each))],
                "datatype": "BYTES",
                "data": [next(texts) for _ in _texts(each)],
            }
            for each in self.inputs
        ]
        return {
            "id": self.id,
            "model_name": served.name,
            "model_version": served.version,
            "outputs": outputs,
        }


def open_envelope(kind: str, body: bytes, max_body: int) -> Envelope:
    try:
        content = parse_json(body, max_body)
        if kind == "kservev2":
            return parsed(_V2, content)
        return _V1(instances=[*map(_unwrapped, parsed(_V1, content).instances)])
    except PayloadError as error:
        raise RequestError(str(error)) from None


def _texts(given: _Input) -> list[str]:
    return [given.data] if isinstance(given.data, str) else given.data


def _unwrapped(instance: Any) -> Any:
    match instance:
        case {"data": inner, **beside} | {"body": inner, **beside}:
            parsed(_EnvelopeFields, beside)
            instance = inner
    match instance:
        case {"b64": str(encoded), **beside}:
            parsed(_EnvelopeFields, beside)
            try:
                return base64.b64decode(encoded).decode()
            except ValueError:
                raise PayloadError("b64 does not hold UTF-8 text in base64.") from None
        case [str(text)]:
            return text
    return instance
