"""Accepts connections and serves each with uvicorn's HTTP/1.1 protocol, within bounds.

By itself, uvicorn accepts until the process is out of files, and waits for ever for a request's
headers or for a client to read. Only this module uses uvicorn. It relies on private parts, which is
why pyproject.toml has an upper bound on the version.
"""

from __future__ import annotations

import asyncio
import logging
import resource
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import h11
from uvicorn.config import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from headstart.server.config import HttpConfig

if TYPE_CHECKING:
    from starlette.types import ASGIApp

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16
_ACCEPT_RETRY_SECONDS = 0.1
_LINGER_SECONDS = 30.0  # for a client that was refused to finish sending
_FULL = "The server has as many connections as --max-connections allows. Try again shortly."


class Connections:
    """All the connections of all listeners. At the limit, a new one evicts the longest idle.

    It accepts them itself, because asyncio's server takes a whole backlog at once and reports none
    until its TLS handshake is over. Either would use up the files before the limit was checked.
    """

    def __init__(
        self, app: ASGIApp, listeners: Sequence[socket.socket], http_config: HttpConfig
    ) -> None:
        self._listeners, self.tls = listeners, http_config.tls()
        self.limit = _fit_to_open_files(http_config.max_connections)
        self.read_timeout = http_config.read_timeout
        self.busy: set[_Connection] = set()
        self.idle: dict[_Connection, None] = {}  # with no request in progress, the oldest first
        self._has_warned = False

        # It warns of every malformed request, and of every offer to upgrade, which it ignores.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        self.uvicorn_state = ServerState()
        self.uvicorn_config = Config(
            app,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=http_config.keep_alive,
            log_config=None,
            access_log=False,
        )
        self.uvicorn_config.load()

    @property
    def requests(self) -> set[asyncio.Task[None]]:
        """A task for each request in progress."""
        return self.uvicorn_state.tasks

    @property
    def are_drained(self) -> bool:
        """Whether every request has ended, and its reply has been sent."""
        return not (self.requests or self.uvicorn_state.connections)

    def start_accepting(self) -> None:
        for listener in self._listeners:
            listener.setblocking(False)
            self._watch(listener)

    def close_ports(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()

    def close_when_idle(self) -> None:
        """Close the idle connections now, and each of the others after its reply."""
        for connection in {*self.idle, *self.uvicorn_state.connections}:
            connection.shutdown()

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:  # still open
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._pause(listener, error)
            return
        if self.idle and len(self.busy) + len(self.idle) >= self.limit:
            del self.idle[oldest := next(iter(self.idle))]
            oldest.shutdown()
        self.idle[_Connection(self, client)] = None

    def _pause(self, listener: socket.socket, error: OSError) -> None:
        """The client stays in the backlog, so the listener stays readable and would spin."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Cannot accept connections: %s. Raise `ulimit -n`.", error.strerror)
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener)
        loop.call_later(_ACCEPT_RETRY_SECONDS, self._watch, listener)


class _Connection(H11Protocol):
    """One client's connection, which times out on slow headers and on a reply that is not read."""

    def __init__(self, owner: Connections, client: socket.socket) -> None:
        super().__init__(owner.uvicorn_config, owner.uvicorn_state, app_state={})
        self._owner, self._socket = owner, client
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._linger_timer: asyncio.TimerHandle | None = None
        self._opening = self.loop.create_task(self._open())

    async def _open(self) -> None:
        tls = self._owner.tls
        timeout = self._owner.read_timeout if tls else None
        try:
            await self.loop.connect_accepted_socket(
                lambda: self, self._socket, ssl=tls, ssl_handshake_timeout=timeout
            )
        except OSError:  # the handshake failed
            self._owner.idle.pop(self, None)
            self._socket.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self._owner.busy) >= self._owner.limit:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, _FULL, "Retry-After: 1")
        else:
            self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.busy.discard(self)
        self._owner.idle.pop(self, None)
        for timer in filter(None, (self._header_timer, self._write_timer, self._linger_timer)):
            timer.cancel()
        if self.cycle:  # or a reference cycle would keep the request in memory
            self.cycle.transport = self.transport
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._linger_timer:
            self._unset_keepalive_if_required()
            return
        if self.transport.is_closing() or self.conn.their_state is h11.MUST_CLOSE:
            return  # h11 would take anything after the last request for an error
        if self not in self._owner.busy and not self._header_timer:  # the next request has begun
            self._start_header_timer()
        super().data_received(data)

    def handle_events(self) -> None:
        self.server_state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self._owner.idle.pop(self, None)
            self._owner.busy.add(self)
            if self.cycle.transport is self.transport:  # the request is new
                self.cycle.transport = self._transport_for_replies()
            if self._header_timer:
                self._header_timer.cancel()
                self._header_timer = None

    def on_response_complete(self) -> None:
        if self in self._owner.busy:  # uvicorn's keep-alive timer now runs
            self._owner.busy.remove(self)
            self._owner.idle[self] = None
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this while it handles h11's error."""
        if self.cycle:  # a malformed body: its route must send nothing more
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        status = getattr(sys.exception(), "error_status_hint", None)
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):  # a reply has begun
            self.transport.close()
        elif status == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
            self._refuse(HTTPStatus.BAD_REQUEST, f"The headers are over {MAX_HEADER_BYTES} bytes.")
        else:
            self._refuse(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")

    def shutdown(self) -> None:
        """Close as soon as the last reply has been written. It may be called again."""
        if self._linger_timer:
            self._close()
        if self.transport and not self.transport.is_closing():  # to close TLS twice breaks it
            super().shutdown()
        if not self.transport or self.transport.is_closing():
            # TLS waits for the client's handshake or close_notify, which an idle one never sends.
            # This ends the wait and, unlike abort(), keeps what a slow client has yet to be sent.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def pause_writing(self) -> None:
        self._abort_if_stalled(None)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _refuse(self, status: HTTPStatus, message: str, *headers: str) -> None:
        head = f"HTTP/1.1 {status} {status.phrase}", "Content-Type: text/plain", "Connection: close"
        lines = *head, *headers, f"Content-Length: {len(message) + 1}", "", f"{message}\n"
        self.transport.write("\r\n".join(lines).encode())
        self._linger()

    def _transport_for_replies(self) -> asyncio.Transport:
        """uvicorn closes it after a last reply, even one that came before the body was read."""
        write, is_closing = self.transport.write, self.transport.is_closing
        methods = SimpleNamespace(write=write, is_closing=is_closing, close=self._close_after_reply)
        return cast(asyncio.Transport, methods)

    def _close_after_reply(self) -> None:
        if self.cycle.response_complete and self.conn.their_state is h11.SEND_BODY:
            self._linger()
        else:
            self._close()

    def _linger(self) -> None:
        """Send nothing more, and discard what comes until the client leaves.

        To close with bytes unread would reset the connection, and the client could lose its reply.
        """
        if self._header_timer:
            self._header_timer.cancel()
        self._linger_timer = self.loop.call_later(_LINGER_SECONDS, self._close)
        self.flow.resume_reading()
        if not self.transport.is_closing() and self.transport.can_write_eof():  # TLS cannot
            with suppress(OSError):  # the client has left
                self.transport.write_eof()

    def _close(self) -> None:
        if not self.transport.is_closing():
            self.transport.close()

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(self._owner.read_timeout, self.shutdown)

    def _abort_if_stalled(self, unsent_before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            timeout = self._owner.read_timeout
            self._write_timer = self.loop.call_later(timeout, self._abort_if_stalled, unsent)


def _fit_to_open_files(wanted: int) -> int:
    """Raise the limit on open files, and return how many connections fit in half of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * wanted if hard == resource.RLIM_INFINITY else min(2 * wanted, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    if files // 2 < wanted:
        logger.info("`ulimit -n` leaves room for %d connections", files // 2)
    return files // 2
