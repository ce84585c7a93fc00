"""Listening sockets, with errors that name the setting to change."""

import errno
import socket
from ipaddress import ip_address

from headstart.errors import SettingsError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int, setting: str = "--port") -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=_family(host), backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is already in use. "
                f"Stop the program that holds it, or choose another with {setting}."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check the host and {setting}."
        ) from None
    # Connections inherit this. asyncio does not set it on a socket made here, and without it a
    # token could wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(host: str) -> str:
    """The IP address that listening on this host would take."""
    try:
        return str(socket.getaddrinfo(host, None, _family(host))[0][4][0])
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot listen on {host} ({error}). Check --host.") from None


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, *, tls: bool = False) -> str:
    (host, port), scheme = listener.getsockname()[:2], "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
