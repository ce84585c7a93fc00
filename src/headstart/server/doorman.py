"""Answers while the models load: alive, but not ready. A probe that timed out would say neither.

It checks no key, so it sends only what needs none: the playground's files, and the load's stage.
"""

import json
import select
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus

from headstart.progress import current_stage
from headstart.server import paths, playground

_LOADING = "The model is still loading. Try again shortly."
# In OpenAI's shape and the old servers' at once.
_NOT_READY = {
    "error": {"message": _LOADING, "type": "server_error", "param": None, "code": None},
    "code": 503,
    "type": "ServiceUnavailableException",
    "message": _LOADING,
}
_JSON = {"Content-Type": "application/json"}
_TRY_AGAIN = {"Retry-After": "1"}


@contextmanager
def minding(listeners: Sequence[socket.socket], tls: ssl.SSLContext | None) -> Iterator[None]:
    """The first listener is that of inference, which has the playground."""
    relieved, relief = socket.socketpair()

    def accept() -> None:
        while relieved not in (ready := select.select([relieved, *listeners], [], [])[0]):
            with suppress(OSError):
                connection, _ = ready[0].accept()
                arguments = connection, tls, ready[0] is listeners[0]
                threading.Thread(target=_answer, args=arguments, daemon=True).start()

    for listener in listeners:
        listener.setblocking(False)
    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    try:
        yield
    finally:
        relief.close()
        thread.join()
        relieved.close()


def _answer(plain: socket.socket, tls: ssl.SSLContext | None, has_playground: bool) -> None:
    plain.settimeout(5)
    with suppress(OSError), plain, tls.wrap_socket(plain, True) if tls else plain as connection:
        method, target = [*connection.recv(4096).decode("latin-1").split(), "", ""][:2]
        path = target.partition("?")[0]
        status, headers, body = _reply(path, has_playground and method in ("GET", "HEAD"))
        headers = headers | {"Content-Length": str(len(body)), "Connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\n{lines}\r\n".encode()
        connection.sendall(head if method == "HEAD" else head + body)
        for _ in range(256):  # closing on unread bytes would reset the connection, reply and all
            if not connection.recv(2**16):
                break


def _reply(path: str, with_playground: bool) -> tuple[HTTPStatus, dict[str, str], bytes]:
    if path in paths.LIVENESS:
        return HTTPStatus.OK, _JSON, b'{"live": true}'
    if with_playground and path in playground.FILES:
        headers, content = playground.read(path)
        if path == "/":  # a browser shows it all the same, and load balancers often probe this path
            return HTTPStatus.SERVICE_UNAVAILABLE, headers | _TRY_AGAIN, content
        return HTTPStatus.OK, headers, content
    stage, percent = current_stage() or (None, None)
    body = _NOT_READY | {"loading": {"stage": stage, "percent": percent}}
    return HTTPStatus.SERVICE_UNAVAILABLE, _JSON | _TRY_AGAIN, json.dumps(body).encode()
