"""What only the old servers' listeners have: two APIs on one port, and TorchServe's own keys."""

from typing import Literal

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server import paths
from headstart.server.middleware import tenants
from headstart.server.protocols.predictions import errors
from headstart.server.protocols.refusals import RefusedError
from headstart.server.protocols.torchserve.keys import REFUSAL, KeyFile


def beside_openai(legacy: ASGIApp, openai: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if found := paths.UNDER_A_MODEL.fullmatch(
            scope["path"]
        ):  # as TorchServe's vLLM handler has it
            scope.update(path=found[3], model=found.group(1, 2))
        await (openai if paths.is_openai(scope["path"]) else legacy)(scope, receive, send)

    return route


def keyed(app: ASGIApp, keys: KeyFile, kind: Literal["inference", "management"]) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        path, given = scope["path"], Headers(scope=scope).get("authorization", "")
        renews = kind == "management" and path == "/token"
        # Unlike our own probes, TorchServe's /ping needs its key.
        is_open = (paths.is_probe(path) and path != "/ping") or paths.is_playground(path)
        if is_open or keys.accepts("API" if renews else kind, given):
            tenants.ignore_key(scope)
            return await app(scope, receive, send)
        refusal = errors.refuse(errors.problem(400, "InvalidKeyException", REFUSAL))
        if paths.is_openai(path) and not paths.UNDER_A_MODEL.fullmatch(path):
            refusal = RefusedError(401, REFUSAL).response(as_openai=True)
        return await refusal(scope, receive, send)

    return check
