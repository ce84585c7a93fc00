"""Encodes and sends a large reply a slice at a time.

Encoding it in one call would hold the GIL for seconds, even on a thread, and would keep several
copies of the reply in memory.
"""

import asyncio
import base64
import io
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from headstart.server.ledger import Reservation

_SLICE_BYTES = 3 * 2**18  # a multiple of 3, so that the base64 of a slice needs no padding
_ITEMS_PER_CALL = 512


@dataclass(frozen=True)
class Base64:
    """An array that `encode_json` writes as one string."""

    array: NDArray[Any]


def encode_json(value: object) -> Iterator[bytes]:
    """Compact JSON, in parts. A list's items must be small. An iterator's may be large."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * (index > 0) + to_json(key) + b":"
            yield from encode_json(item)
        yield b"}"
    elif isinstance(value, Iterator) or (isinstance(value, np.ndarray) and value.ndim > 1):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * (index > 0)
            yield from encode_json(item)
        yield b"]"
    elif isinstance(value, list | np.ndarray):
        yield b"["
        for start in range(0, len(value), _ITEMS_PER_CALL):
            items = value[start : start + _ITEMS_PER_CALL]
            text = _to_json(items if isinstance(items, list) else items.tolist())
            yield b"," * (start > 0) + text[1:-1]
        yield b"]"
    elif isinstance(value, Base64):
        yield b'"'
        yield from map(base64.b64encode, _raw_slices(value.array))
        yield b'"'
    else:
        yield _to_json(value)


def encode_indented(value: object, *, ensure_ascii: bool) -> Iterator[str]:
    """The text of `json.dumps(value, indent=2)`, in parts."""
    tokens = json.JSONEncoder(indent=2, ensure_ascii=ensure_ascii).iterencode(value)
    while part := "".join(islice(tokens, _ITEMS_PER_CALL)):
        yield part


def encode_npy(array: NDArray[Any]) -> Iterator[bytes]:
    """The bytes of `np.save`, in parts."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    yield header.getvalue()
    yield from _raw_slices(array)


async def sliced_response(
    parts: Iterable[bytes], media_type: str | None, reservation: Reservation
) -> Response:
    """For a `Deferred` to return. A reply that fits in one slice is sent with its length."""
    remaining = iter(parts)

    async def next_slice() -> bytes:
        if reservation.is_large:
            return await asyncio.to_thread(_take_slice, remaining)
        return _take_slice(remaining)  # sooner than a thread could be woken

    async def slices(data: bytes) -> AsyncIterator[bytes]:
        while data:
            yield data
            data = await next_slice()

    if len(first := await next_slice()) < _SLICE_BYTES:
        return Response(first, media_type=media_type)
    return _Slices(slices(first), media_type=media_type)


async def json_response(body: object, reservation: Reservation) -> Response:
    return await sliced_response(encode_json(body), "application/json", reservation)


class _Slices(StreamingResponse):
    """Leaves it to the `Deferred` around it to notice that the client has gone."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def _take_slice(parts: Iterator[bytes]) -> bytes:
    """Shorter than `_SLICE_BYTES` only at the end."""
    data = bytearray()
    for part in parts:
        data += part
        if len(data) >= _SLICE_BYTES:
            break
    return bytes(data)


def _raw_slices(array: NDArray[Any]) -> Iterator[bytes]:
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, len(data), _SLICE_BYTES):
        yield data[start : start + _SLICE_BYTES].tobytes()


def _to_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
