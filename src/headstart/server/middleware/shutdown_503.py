"""Answers 503 to a request that arrives during shutdown, or that shutdown cancels."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server import paths
from headstart.server.lifecycle import lifecycle
from headstart.server.middleware.request_log import request_log_of
from headstart.server.protocols.base import RefusedError, protocol_of
from headstart.server.protocols.errors import STOPPING


def shutdown_503(app: ASGIApp) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if not lifecycle.is_ending or scope["path"] in paths.LIVENESS:
            with suppress(asyncio.CancelledError):
                await app(scope, receive, send)
                return
        if not request_log_of(scope).has_replied:
            await protocol_of(scope).refuse(RefusedError(503, STOPPING))(scope, receive, send)

    return middleware
