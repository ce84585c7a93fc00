"""Every failure in OpenAI's error format."""

import json
import logging

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from headstart.errors import EngineError, Fault, HeadstartError, RequestError
from headstart.server.openai.choices import Json

logger = logging.getLogger(__name__)

_FAULTS: dict[Fault, tuple[int, str | None]] = {
    Fault.INVALID: (400, None),
    Fault.TOO_LONG: (400, "context_length_exceeded"),
    Fault.UNKNOWN_MODEL: (404, "model_not_found"),
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """For the OpenAPI document."""

    error: Problem


def install_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        status, body = describe(error)
        headers = error.headers if isinstance(error, HTTPException) else None
        # Escaped to ASCII, since a message may quote input that is not valid Unicode.
        return Response(json.dumps(body), status, headers, "application/json")

    for kind in (HeadstartError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def describe(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body."""
    if isinstance(error, RequestValidationError):
        error = _explain(error)
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, RequestError):
        (status, code), param = _FAULTS[error.fault], error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}. See /openapi.json for the API."
    elif not isinstance(error, HeadstartError):  # a bug, whose text may hold paths
        message = "The server failed on this request, and its log says why."
    elif isinstance(error, EngineError) and error.__cause__:  # a plugin's bug, likewise
        logger.error("%s", error, exc_info=error.__cause__)
        message += " The server's log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _explain(error: RequestValidationError) -> RequestError:
    problem = error.errors()[0]
    _, *place = problem["loc"]
    if problem["type"] == "json_invalid":
        return RequestError(
            f"The body is not valid JSON: {problem['ctx']['error']} at character {place[0]}."
        )
    if not place:
        return RequestError("Send a JSON object, with the header Content-Type: application/json.")
    # A union reports a problem for each of its members, under the member's type name.
    fields = [part for part in place if isinstance(part, int) or _is_field_name(part)]
    rivals = (p for p in error.errors() if list(p["loc"][1 : 1 + len(fields)]) == fields)
    reasons = " or: ".join(dict.fromkeys(rival["msg"] for rival in rivals))
    return RequestError(f"{'.'.join(map(str, fields))}: {reasons}.", str(place[0]))


def _is_field_name(part: str) -> bool:
    return part.isidentifier() and part not in ("str", "bool", "Tool")
