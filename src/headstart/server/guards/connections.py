"""Bounds on a connection, for what happens before a request exists or after it is answered."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from headstart.server.guards.upgrades import NeverUpgrading

MOST_HEADER_BYTES = 2**16


def patient_for(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn itself would wait for ever for a request's headers, or for a client to read."""

    class Connection(NeverUpgrading):
        _timer: asyncio.TimerHandle | None = None
        _stall: asyncio.TimerHandle | None = None
        _unused = 0  # bytes since the last that were part of a body, or that ended a request

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._socket = transport.get_extra_info("socket")
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            for timer in filter(None, (self._timer, self._stall)):
                timer.cancel()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            self._unused += len(data)
            super().data_received(data)
            if self._unused > MOST_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MOST_HEADER_BYTES} bytes.")

        def on_headers_complete(self) -> None:
            if self._timer:
                self._timer.cancel()
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._unused = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._unused = 0
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if not self.pipeline:
                self._await_headers()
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
