"""Reads a request's whole body before its route runs, within bounds on size and time."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headstart.errors import RequestError
from headstart.server import paths
from headstart.server.estimates import BYTES_PER_BODY_BYTE
from headstart.server.ledger import reservation_of
from headstart.server.protocols.base import RefusedError, protocol_of

DEFAULT_MAX_BODY = 8 * 2**20


def body_limit(app: ASGIApp, max_body: int, timeout: float) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        scope["max_body"] = max_body
        # Anyone may call these, and none of them has a use for a body.
        is_public = paths.is_probe(scope["path"]) or paths.is_playground(scope["path"])
        try:
            body = b"" if is_public else await _read_body(scope, receive, max_body, timeout)
        except RefusedError as error:
            return await protocol_of(scope).refuse(error)(scope, receive, send)
        if body is None:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await app(scope, replay, send)

    return middleware


def max_body_of(scope: Scope) -> int:
    """The limit of the request's listener, which the bounds on JSON follow."""
    max_body: int = scope["max_body"]
    return max_body


async def _read_body(scope: Scope, receive: Receive, max_body: int, timeout: float) -> bytes | None:
    """The body, or None if the client leaves first."""
    parts, size = [], 0
    announced = int(Headers(scope=scope).get("content-length", 0))
    try:
        async with asyncio.timeout(timeout):
            while max(size, announced) <= max_body:
                if (message := await receive())["type"] == "http.disconnect":
                    return None
                parts.append(message.get("body", b""))
                size += len(parts[-1])
                _reserve(scope, len(parts[-1]))
                if size <= max_body and not message.get("more_body"):
                    return b"".join(parts)
    except TimeoutError:
        raise RefusedError(
            408,
            f"The body took over {timeout:g} seconds to arrive. "
            "Send it faster, or raise --read-timeout.",
        ) from None
    raise RefusedError(
        413,
        f"The body is over {max_body} bytes. Send less, or raise --max-body or max_request_size.",
    )


def _reserve(scope: Scope, num_bytes: int) -> None:
    """Reserve memory as the body arrives, since to announce one costs a client nothing."""
    try:
        reservation_of(scope).reserve_bytes(BYTES_PER_BODY_BYTE * num_bytes)
    except RequestError as error:
        raise RefusedError(429, str(error)) from None
