"""The guards, in their order: nothing is read from a client that has no business here."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headstart.errors import RequestError
from headstart.server import paths
from headstart.server.ledger import Ledger
from headstart.server.lifecycle import lifecycle
from headstart.server.middleware import limits
from headstart.server.middleware.access import Access
from headstart.server.middleware.tenants import bearer_token
from headstart.server.protocols.failures import STOPPING
from headstart.server.protocols.refusals import RefusedError

_SMALL_BODY = 2**16  # which is checked sooner than a thread could be woken


def auth(app: ASGIApp, access: Access, ledger: Ledger, *, only_openai: bool) -> ASGIApp:
    async def admit(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check(scope)
        except RefusedError as refusal:
            as_openai = only_openai or paths.is_openai(scope["path"])
            return await refusal.response(as_openai=as_openai)(scope, receive, send)
        with ledger.open(scope, bearer_token(scope) if len(set(access.keys)) > 1 else None):
            return await app(scope, receive, send)

    return admit


def limit_body(app: ASGIApp, max_bytes: int, seconds: float, *, only_openai: bool) -> ASGIApp:
    async def limit(scope: Scope, receive: Receive, send: Send) -> None:
        is_openai = only_openai or paths.is_openai(scope["path"])
        # Anyone may call these, and none of them has a use for a body.
        is_open = paths.is_probe(scope["path"]) or paths.is_playground(scope["path"])
        limits.body_limit.set(max_bytes)
        try:
            body = b"" if is_open else await limits.read_body(scope, receive, seconds)
            if body is None:
                return None
            if is_openai:  # an old protocol's handler checks whatever it takes for JSON
                await _check_json(body)
        except RefusedError as refusal:
            return await refusal.response(as_openai=is_openai)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await app(scope, again, send)

    return limit


def shutdown_503(app: ASGIApp, *, only_openai: bool) -> ASGIApp:
    """Answer 503 to a request that arrives during shutdown, or that shutdown cancels."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if not lifecycle.is_ending or scope["path"] in paths.LIVENESS:
            with suppress(asyncio.CancelledError):
                return await app(scope, receive, send)
        if not scope["visit"].has_replied:
            as_openai = only_openai or paths.is_openai(scope["path"])
            await RefusedError(503, STOPPING).response(as_openai=as_openai)(scope, receive, send)
        return None

    return middleware


async def _check_json(body: bytes) -> None:
    try:
        if len(body) > _SMALL_BODY:
            await asyncio.to_thread(limits.check_json, body)
        else:
            limits.check_json(body)
    except RequestError as error:
        raise RefusedError(400, str(error)) from None
