"""Host, Origin and keys."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from headstart.server import paths
from headstart.server.middleware.tenants import bearer_token
from headstart.server.protocols.refusals import RefusedError
from headstart.server.sites import pattern_for


@dataclass(frozen=True)
class Access:
    keys: Sequence[str]
    hosts: Sequence[str]
    origins: Sequence[str]
    on_loopback: bool

    def check(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if paths.is_probe(path):
            return
        host = headers.get("host", "").lower()
        self._check_host(host)
        if origin := headers.get("origin"):
            self._check_origin(origin.lower(), host)
        if self.keys and not paths.is_playground(path) and not self._accepts(bearer_token(scope)):
            raise RefusedError(
                401, "Send a valid API key, in the header Authorization: Bearer KEY."
            )

    def _check_host(self, host: str) -> None:
        """A web page can point a name of its own at 127.0.0.1, and then read what we answer."""
        if not (self.hosts or self.on_loopback) or "*" in self.hosts:
            return
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
            if name != "localhost" and not re.fullmatch(pattern_for(self.hosts), name):
                ip_address(name)
        except ValueError:
            raise RefusedError(
                403,
                f"This server does not answer to the name {host[:100]!r}. "
                "Add it with --allowed-host.",
            ) from None

    def _check_origin(self, origin: str, host: str) -> None:
        """CORS alone would hide the answer from another site's page, but still do the work."""
        is_own = origin.partition("://")[2] == host
        if not is_own and not re.fullmatch(pattern_for(self.origins), origin):
            raise RefusedError(
                403,
                f"Pages from {origin[:100]!r} may not use this server. "
                "Add it with --allowed-origin.",
            )

    def _accepts(self, given: str) -> bool:
        """In a time that says nothing of the keys, nor of their lengths."""
        digest = sha256(given.encode()).digest()
        return (
            sum(secrets.compare_digest(digest, sha256(k.encode()).digest()) for k in self.keys) > 0
        )
