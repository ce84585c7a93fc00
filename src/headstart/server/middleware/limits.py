"""Bounds on a request's body. docs/operating.md lists them all."""

import asyncio
import json
from contextvars import ContextVar

import numpy as np
from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from headstart.errors import RequestError
from headstart.server.estimates import BYTES_PER_BODY_BYTE
from headstart.server.ledger import reservation_of
from headstart.server.protocols.refusals import RefusedError

DEFAULT_BODY_BYTES = 8 * 2**20
MAX_DEPTH = 128

# Parsing holds the GIL for a time that goes by the number of values, and so stalls every stream.
_BYTES_FOR_A_VALUE = 32
_STRUCTURE = b'"[]{},'
_ALL_ELSE = bytes(set(range(256)) - set(_STRUCTURE))

body_limit = ContextVar("body_limit", default=DEFAULT_BODY_BYTES)


async def read_body(scope: Scope, receive: Receive, seconds: float) -> bytes | None:
    """None if the client leaves first."""
    most, parts, size = body_limit.get(), [], 0
    announced = int(Headers(scope=scope).get("content-length", 0))
    try:
        async with asyncio.timeout(seconds):
            while max(size, announced) <= most:
                if (message := await receive())["type"] == "http.disconnect":
                    return None
                parts.append(message.get("body", b""))
                size += len(parts[-1])
                _reserve(scope, len(parts[-1]))
                if size <= most and not message.get("more_body"):
                    return b"".join(parts)
    except TimeoutError:
        raise RefusedError(
            408,
            f"The body took over {seconds:g} seconds to arrive. "
            "Send it faster, or raise --read-timeout.",
        ) from None
    raise RefusedError(
        413, f"The body is over {most} bytes. Send less, or raise --max-body or max_request_size."
    )


def _reserve(scope: Scope, num_bytes: int) -> None:
    """As the body arrives, since to announce one costs a client nothing."""
    try:
        reservation_of(scope).reserve_bytes(BYTES_PER_BODY_BYTE * num_bytes)
    except RequestError as error:
        raise RefusedError(429, str(error)) from None


def check_json(body: bytes) -> None:
    """Its depth and its number of values, without parsing it."""
    max_values = max(body_limit.get(), DEFAULT_BODY_BYTES) // _BYTES_FOR_A_VALUE
    if len(body) <= MAX_DEPTH:
        return
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):  # as json.loads does
        body = body.decode(encoding, errors="replace").encode()
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_ELSE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens, closes = np.isin(marks, list(b"[{")), np.isin(marks, list(b"]}"))
    if np.count_nonzero(opens | (marks == ord(","))) > max_values:
        raise RequestError(
            f"The body has over {max_values} values. Send fewer, or raise --max-body."
        )
    if (
        np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0)
        > MAX_DEPTH
    ):
        raise RequestError(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
