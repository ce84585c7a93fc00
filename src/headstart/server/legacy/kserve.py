"""KServe's two envelopes. Each instance in one is a prediction of its own, and none streams."""

import base64
import json
import uuid
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from headstart.errors import RequestError
from headstart.server.handlers.base import Json, PayloadError, parse_json, parsed
from headstart.server.served import Served
from headstart.validation import Items


class Envelope(Protocol):
    instances: list[Any]

    def reply(self, served: Served, predictions: list[Any]) -> Json: ...


class _V1(BaseModel):
    instances: list[Any]

    def reply(self, served: Served, predictions: list[Any]) -> Json:
        return {"predictions": predictions}


class _Input(BaseModel):
    name: str = "input-0"
    datatype: Literal["BYTES"] = "BYTES"
    data: Items[str] | str


class _V2(BaseModel):
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    inputs: Items[_Input] = Field(min_length=1)
    instances: list[Any] = []

    def reply(self, served: Served, predictions: list[Any]) -> Json:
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


def open_envelope(kind: str, body: bytes) -> Envelope:
    try:
        if kind == "kservev2":
            envelope = parsed(_V2, parse_json(body))
            envelope.instances = [text for each in envelope.inputs for text in _texts(each)]
            return envelope
        return _V1(instances=[*map(_unwrapped, parsed(_V1, parse_json(body)).instances)])
    except PayloadError as error:
        raise RequestError(str(error)) from None


def joined(parts: list[Any]) -> Any:
    """What a stream's parts add up to: texts and lists are joined, field by field."""
    parts = [part.decode(errors="replace") if isinstance(part, bytes) else part for part in parts]
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    if all(isinstance(part, list) for part in parts):
        return [item for part in parts for item in part]
    if all(isinstance(part, dict) and "text" in part for part in parts):
        fields = dict.fromkeys(field for part in parts for field in part)
        return {field: joined([part[field] for part in parts if field in part]) for field in fields}
    return parts[0] if len(parts) == 1 else parts


def _texts(given: _Input) -> list[str]:
    return [given.data] if isinstance(given.data, str) else given.data


def _unwrapped(instance: Any) -> Any:
    match instance:
        case {"data": inner} | {"body": inner}:
            instance = inner
    match instance:
        case {"b64": str(encoded)}:
            try:
                return base64.b64decode(encoded).decode()
            except ValueError:
                raise PayloadError("b64 does not hold UTF-8 text in base64.") from None
        case [str(text)]:
            return text
    return instance
