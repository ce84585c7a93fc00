"""Bounds on a connection, for what happens before a request exists or after it is answered."""

from __future__ import annotations

import asyncio
import logging
import resource
import socket
from contextlib import suppress
from typing import Any

from headstart.server.middleware.upgrades import NeverUpgrading

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16
_FULL = b"The server has as many connections as --max-connections allows. Try again shortly.\n"
_FULL_REPLY = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n"
    b"Retry-After: 1\r\nConnection: close\r\n\r\n%b" % (len(_FULL), _FULL)
)


def allowed_connections(wanted: int) -> int:
    """Raises the limit on open files to fit them. Half of it stays free for everything else."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * wanted if hard == resource.RLIM_INFINITY else min(2 * wanted, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    if files // 2 < wanted:
        logger.info("`ulimit -n` leaves room for %d connections", files // 2)
    return files // 2


def bounded_connection(seconds: float, max_connections: int) -> type[asyncio.Protocol]:
    """uvicorn itself takes any number, and waits for ever for headers or for a client to read.

    Past the limit, a new connection takes the place of the one that has been idle for longest.
    """
    busy: set[Connection] = set()
    idle: dict[Connection, None] = {}  # without a request in progress, the longest first

    class Connection(NeverUpgrading):
        _timer: asyncio.TimerHandle | None = None
        _stall: asyncio.TimerHandle | None = None
        _unused = 0  # bytes since the last that were part of a body, or that ended a request

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._socket = transport.get_extra_info("socket")
            if len(busy) >= max_connections:
                self.transport.write(_FULL_REPLY)
                self.transport.close()
                return
            if len(busy) + len(idle) >= max_connections:
                del idle[oldest := next(iter(idle))]
                oldest.shutdown()
            idle[self] = None
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            busy.discard(self)
            idle.pop(self, None)
            for timer in filter(None, (self._timer, self._stall)):
                timer.cancel()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self in idle and not self._timer:  # the next request has begun
                self._await_headers()
            self._unused += len(data)
            super().data_received(data)
            if self._unused > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES} bytes.")

        def on_headers_complete(self) -> None:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            idle.pop(self, None)
            busy.add(self)
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._unused = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._unused = 0
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if self in busy and not self.pipeline:  # uvicorn's keep-alive timer now runs
                busy.remove(self)
                idle[self] = None
            super().on_response_complete()

        def shutdown(self) -> None:
            """Closes as soon as the last reply has been written. It may be called again."""
            if not self.transport.is_closing():  # to close TLS twice breaks its transport
                super().shutdown()
            if self.transport.is_closing():
                # TLS waits for the client's goodbye, which an idle one never sends. This ends the
                # wait and, unlike abort(), keeps what a slow client has yet to be sent.
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RD)

        def pause_writing(self) -> None:
            self._await_reading(None)
            super().pause_writing()

        def resume_writing(self) -> None:
            if self._stall:
                self._stall.cancel()
            super().resume_writing()

        def _await_headers(self) -> None:
            self._timer = self.loop.call_later(seconds, self.transport.close)

        def _await_reading(self, unread_before: int | None) -> None:
            if (unread := self.transport.get_write_buffer_size()) == unread_before:
                self.transport.abort()
            else:
                self._stall = self.loop.call_later(seconds, self._await_reading, unread)

    return Connection
