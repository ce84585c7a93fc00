"""Answers while the models load: alive, but not ready. A probe that timed out would say neither."""

import json
import select
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from headstart.server import paths

_LOADING = "The model is still loading. Try again shortly."
# In OpenAI's shape and the old servers' at once.
_NOT_READY = {
    "error": {"message": _LOADING, "type": "server_error", "param": None, "code": None},
    "code": 503,
    "type": "ServiceUnavailableException",
    "message": _LOADING,
}


@contextmanager
def minding(listeners: Sequence[socket.socket], tls: ssl.SSLContext | None) -> Iterator[None]:
    relieved, relief = socket.socketpair()

    def accept() -> None:
        while relieved not in (ready := select.select([relieved, *listeners], [], [])[0]):
            with suppress(OSError):
                connection, _ = ready[0].accept()
                threading.Thread(target=_answer, args=(connection, tls), daemon=True).start()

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


def _answer(plain: socket.socket, tls: ssl.SSLContext | None) -> None:
    plain.settimeout(5)
    with suppress(OSError), plain, tls.wrap_socket(plain, True) if tls else plain as connection:
        target = b"".join(connection.recv(4096).split()[1:2]).partition(b"?")[0]
        is_live = target.decode("latin-1") in paths.LIVENESS
        status = "200 OK" if is_live else "503 Service Unavailable\r\nRetry-After: 1"
        body = json.dumps({"live": True} if is_live else _NOT_READY)
        headers = (
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        )
        connection.sendall(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}".encode())
        for _ in range(256):  # closing on unread bytes would reset the connection, reply and all
            if not connection.recv(2**16):
                break
