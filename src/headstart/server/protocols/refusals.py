"""A guard's refusal, in the shape that the client's protocol gives its errors."""

import json

from starlette.responses import Response

from headstart.server.protocols.failures import TRY_AGAIN

_NAMES = {  # OpenAI's code, and TorchServe's type
    400: (None, "BadRequestException"),
    401: ("invalid_api_key", "InvalidKeyException"),
    403: ("forbidden", "ForbiddenException"),
    408: ("request_timeout", "RequestTimeoutException"),
    413: ("request_too_large", "RequestTooLargeException"),
    429: ("rate_limit_exceeded", "ServiceUnavailableException"),
    503: (None, "ServiceUnavailableException"),
}


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self, *, as_openai: bool) -> Response:
        code, kind = _NAMES[self.status]
        status = 503 if self.status == 429 and not as_openai else self.status
        body: object = {"code": status, "type": kind, "message": str(self)}
        if as_openai:
            blame = "invalid_request_error" if self.status < 500 else "server_error"
            fields = {"type": blame, "param": None, "code": code}
            body = {"error": {"message": str(self), **fields}}
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: TRY_AGAIN,
            503: TRY_AGAIN,
        }
        return Response(json.dumps(body), status, headers.get(self.status), "application/json")
