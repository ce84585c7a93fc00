"""Finds what a client sent, in any of the ways that the old servers took it."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from headstart.errors import RequestError
from headstart.server.middleware.body_limit import max_body_of
from headstart.server.protocols.fields import Fields
from headstart.server.protocols.handlers.base import Extras, PayloadError, parse_json, parsed

_FIELDS, _MAX_FIELDS = ("data", "body"), 1000


class _QueryFields(Fields):
    """A query's parameters and a form's other fields, which no handler sees."""

    logs_names = False

    @classmethod
    def remedy_for(cls, name: str) -> str | None:
        remedy = "Options belong in a JSON body, not in a query or a form's fields."
        return remedy if name in Extras.model_fields else None


def check_other_fields(fields: Mapping[str, object]) -> None:
    parsed(_QueryFields, {name: fields[name] for name in fields if name not in _FIELDS})


async def without_form(request: Request, body: bytes) -> bytes:
    """A form's field `data` or `body`. Or else the body, since curl calls any text a form."""
    match _media_type(request):
        case "application/x-www-form-urlencoded":
            if body.count(b"&") > _MAX_FIELDS:
                return body
            pairs = await asyncio.to_thread(parse_qsl, body.decode("latin-1"), encoding="latin-1")
            fields = dict(pairs)
            if name := next((name for name in _FIELDS if name in fields), None):
                check_other_fields(fields)
                return fields[name].encode("latin-1")
        case "multipart/form-data":
            return await _multipart_field(request, body)
    return body


def content_of(request: Request, body: object) -> Any:
    """Parsed if the client said that it is JSON, and else text. A plugin may have given either."""
    if not isinstance(body, bytes):
        return body
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PayloadError(f"The body is not UTF-8 text: {error}.") from None
    is_json = _media_type(request) == "application/json"
    return parse_json(text, max_body_of(request.scope)) if is_json else text


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _multipart_field(request: Request, body: bytes) -> bytes:
    async def stream() -> AsyncGenerator[bytes]:
        yield body

    try:
        form = await MultiPartParser(request.headers, stream(), max_part_size=len(body)).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The multipart body is malformed: {error}") from None
    try:
        value = next((form[name] for name in _FIELDS if name in form), None)
        if value is None:
            raise RequestError("The form has no field named data or body. Send the input as one.")
        check_other_fields(form)
        return await value.read() if isinstance(value, UploadFile) else value.encode()
    finally:
        await form.close()
