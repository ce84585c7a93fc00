"""What every request on an old server's listener passes: an id, a key, and a line in the log."""

import re
import time
import uuid
from collections.abc import Callable
from typing import Literal

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headstart.server import tenants
from headstart.server.legacy import errors
from headstart.server.legacy.keys import REFUSAL, KeyFile

_OPENAI_PATHS = re.compile(
    r"/v1/(?!models/.*:predict$).*|/(health|tokenize|detokenize|tokenizer_info|openapi\.json)"
)
_UNDER_A_MODEL = re.compile(r"/predictions/([^/]+)(?:/([^/]+))?(/v1/.+)")


def beside_openai(legacy: ASGIApp, openai: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if found := _UNDER_A_MODEL.fullmatch(scope["path"]):  # as TorchServe's vLLM handler has it
            scope.update(path=found[3], model=found.group(1, 2))
        await (openai if _OPENAI_PATHS.fullmatch(scope["path"]) else legacy)(scope, receive, send)

    return route


def keyed(app: ASGIApp, keys: KeyFile, kind: Literal["inference", "management"]) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        path, given = scope["path"], Headers(scope=scope).get("authorization", "")
        renews = kind == "management" and path == "/token"
        if path == "/health" or keys.accepts("API" if renews else kind, given):
            tenants.ignore_key(scope)
            return await app(scope, receive, send)
        refusal = errors.refuse(errors.problem(400, "InvalidKeyException", REFUSAL))
        if _OPENAI_PATHS.fullmatch(path):
            problem = {
                "message": REFUSAL,
                "type": "invalid_request_error",
                "param": None,
                "code": "invalid_api_key",
            }
            refusal = errors.respond({"error": problem}, 401)
        return await refusal(scope, receive, send)

    return check


def limited(app: ASGIApp, most_bytes: int) -> ASGIApp:
    async def limit(scope: Scope, receive: Receive, send: Send) -> None:
        left = most_bytes

        async def counted() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(
                    413,
                    f"The body is over {most_bytes} bytes. Send less, or raise max_request_size",
                )
            return message

        await app(scope, counted, send)

    return limit


def observed(app: ASGIApp, record: Callable[[Scope, int, float], None] | None) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 499  # for a client that left before any reply

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", str(uuid.uuid4()).encode()),
                ]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            if record:
                record(scope, status, time.perf_counter() - start)

    return observe
