"""The ASGI app that answers while the models load: alive, but not ready.

Without it a probe would time out, which says neither. It checks no API key, so it sends only what
needs none: the playground's files and the stage of the load. It runs before FastAPI is imported.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from headstart.progress import current_stage
from headstart.server import paths, playground

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

_MESSAGE = "The model is still loading. Try again shortly."
# In OpenAI's error format and TorchServe's at once, since the protocols are not known yet.
_NOT_READY = {
    "error": {"message": _MESSAGE, "type": "server_error", "param": None, "code": None},
    "code": 503,
    "type": "ServiceUnavailableException",
    "message": _MESSAGE,
}
_JSON = {"Content-Type": "application/json"}
_RETRY_AFTER = {"Retry-After": "1"}


def loading_app(*, with_playground: bool) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["method"] in ("GET", "HEAD") else None
        status, headers, body = _reply(path, with_playground)
        headers = headers | {"Content-Length": str(len(body)), "Connection": "close"}
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": fields})
        await send({"type": "http.response.body", "body": body})

    return app


def _reply(path: str | None, with_playground: bool) -> tuple[int, dict[str, str], bytes]:
    if path in paths.LIVENESS:
        return 200, _JSON, b'{"live": true}'
    if with_playground and path in playground.FILES:
        headers, content = playground.read(path)
        if path == "/":  # load balancers often probe it, and a browser shows the page regardless
            return 503, headers | _RETRY_AFTER, content
        return 200, headers, content
    stage, percent = current_stage() or (None, None)
    body = _NOT_READY | {"loading": {"stage": stage, "percent": percent}}
    return 503, _JSON | _RETRY_AFTER, json.dumps(body).encode()
