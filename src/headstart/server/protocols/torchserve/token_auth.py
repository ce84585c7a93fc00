"""The middleware that asks for TorchServe's own keys, in place of the API keys."""

from typing import Literal

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server import paths
from headstart.server.middleware import tenants
from headstart.server.protocols.base import RefusedError, protocol_of
from headstart.server.protocols.openai.app import MODEL_PREFIX
from headstart.server.protocols.predictions import errors
from headstart.server.protocols.predictions.protocol import PREDICTIONS
from headstart.server.protocols.torchserve.keys import KeyFile

_REFUSAL = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"


def token_auth(app: ASGIApp, keys: KeyFile, kind: Literal["inference", "management"]) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        path, given = scope["path"], Headers(scope=scope).get("authorization", "")
        is_renewal = kind == "management" and path == "/token"
        # Unlike our own probes, TorchServe's /ping needs its key.
        is_public = (paths.is_probe(path) and path != "/ping") or paths.is_playground(path)
        if is_public or keys.accepts("API" if is_renewal else kind, given):
            tenants.ignore_key(scope)
            await app(scope, receive, send)
        else:
            await _refusal(scope)(scope, receive, send)

    return middleware


def _refusal(scope: Scope) -> Response:
    """TorchServe's 400 on the paths that it has, and a 401 on the others."""
    protocol = protocol_of(scope)
    if protocol is PREDICTIONS or MODEL_PREFIX.fullmatch(scope["path"]):
        return errors.refuse(errors.problem(400, "InvalidKeyException", _REFUSAL))
    return protocol.refuse(RefusedError(401, _REFUSAL))
