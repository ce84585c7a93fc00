"""Errors in OpenAI's format."""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from headstart.errors import Fault, HeadstartError, RequestError
from headstart.server.protocols.errors import RETRY_AFTER, during_shutdown, public_message
from headstart.server.protocols.openai.choices import Json
from headstart.server.protocols.validation import first_problem

_FAULTS: dict[Fault, tuple[int, str | None]] = {
    Fault.INVALID: (400, None),
    Fault.TOO_LONG: (400, "context_length_exceeded"),
    Fault.UNKNOWN_MODEL: (404, "model_not_found"),
    Fault.UNKNOWN_VERSION: (404, "model_not_found"),
    Fault.CONFLICT: (409, None),
    Fault.BUSY: (429, "rate_limit_exceeded"),
    Fault.UNAVAILABLE: (503, None),
}
_REFUSAL_CODES = {
    401: "invalid_api_key",
    403: "forbidden",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """The schema of an error, for the OpenAPI document."""

    error: Problem


def install_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        status, body = describe(error)
        headers = error.headers if isinstance(error, HTTPException) else None
        if status in (429, 503):
            headers = RETRY_AFTER
        # Escaped to ASCII, since a message may quote input that is not valid Unicode.
        return Response(json.dumps(body), status, headers, "application/json")

    for kind in (HeadstartError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def describe(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body."""
    error = during_shutdown(error)
    if isinstance(error, RequestValidationError):
        error = _explain(error)
    status, param, code = 500, None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}. See /openapi.json for the API."
    else:
        message = public_message(error)
    if isinstance(error, RequestError):
        (status, code), param = _FAULTS[error.fault], error.param
    return status, _body(status, message, param, code)


def format_refusal(status: int, message: str) -> tuple[int, Json]:
    return status, _body(status, message, None, _REFUSAL_CODES.get(status))


def _body(status: int, message: str, param: str | None, code: str | None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _explain(error: RequestValidationError) -> RequestError:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return RequestError(
            f"The body is not valid JSON: {problem['ctx']['error']} "
            f"at character {problem['loc'][1]}."
        )
    return first_problem(error.errors(), skip=1)
