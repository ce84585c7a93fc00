"""The record that describes a protocol to the middleware, which knows no protocol by name.

To add a protocol, write its `Protocol` and an ASGI app with its routes, and list the pair in
`inference_apps`, in server/app.py.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from headstart.server.protocols.errors import RETRY_AFTER

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: RETRY_AFTER,
    503: RETRY_AFTER,
}


class RefusedError(Exception):
    """The middleware has refused a request, before any route saw it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Protocol:
    """One family of HTTP APIs, such as OpenAI's."""

    owns_path: Callable[[str], bool]
    # The API key that a request carries, or "".
    api_key: Callable[[Scope], str]
    # The status and the JSON body that its clients expect, for a refusal's status and message.
    format_refusal: Callable[[int, str], tuple[int, object]]

    def refuse(self, error: RefusedError) -> Response:
        status, body = self.format_refusal(error.status, str(error))
        return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


# The protocols of one listener, each with the app that has its routes. A request goes to the first
# that owns its path, or else to the last.
ProtocolApps = Mapping[Protocol, ASGIApp]


def protocol_of(scope: Scope) -> Protocol:
    protocol: Protocol = scope["protocol"]
    return protocol
