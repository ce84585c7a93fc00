"""Replies that stop their work as soon as the client goes away, even before their first byte."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send


class EventStream(StreamingResponse):
    """Server-sent events, each flushed as it is produced."""

    def __init__(self, events: AsyncGenerator[bytes]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await _while_connected(self.stream_response(send), receive)


class Deferred(Response):
    """A whole reply that takes a while to make."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def reply() -> None:
            await (await self._make())(scope, receive, send)

        await _while_connected(reply(), receive)


async def _while_connected(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait((working,))
    if not working.cancelled():
        working.result()
