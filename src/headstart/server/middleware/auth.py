"""Checks a request's Host, Origin and API key, and opens its reservation in the ledger."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server import paths
from headstart.server.ledger import Ledger
from headstart.server.protocols.base import RefusedError, protocol_of
from headstart.server.sites import pattern_for


@dataclass(frozen=True)
class AccessPolicy:
    """Who may call one listener. Without any `keys`, none is asked for."""

    keys: Sequence[str]
    hosts: Sequence[str]
    origins: Sequence[str]
    on_loopback: bool

    def check(self, scope: Scope, api_key: str) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if paths.is_probe(path):
            return
        host = headers.get("host", "").lower()
        self._check_host(host)
        if origin := headers.get("origin"):
            self._check_origin(origin.lower(), host)
        if self.keys and not paths.is_playground(path) and not self._accepts(api_key):
            raise RefusedError(
                401, "Send a valid API key, in the header Authorization: Bearer KEY."
            )

    def _check_host(self, host: str) -> None:
        """Stop DNS rebinding, by which a web page points its own name at 127.0.0.1."""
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
        """Refuse other sites' pages. CORS alone would hide the reply, but still do the work."""
        is_own = origin.partition("://")[2] == host
        if not is_own and not re.fullmatch(pattern_for(self.origins), origin):
            raise RefusedError(
                403,
                f"Pages from {origin[:100]!r} may not use this server. "
                "Add it with --allowed-origin.",
            )

    def _accepts(self, given: str) -> bool:
        """Compare in constant time. Digests hide the keys' lengths as well."""
        digest = sha256(given.encode()).digest()
        return (
            sum(secrets.compare_digest(digest, sha256(k.encode()).digest()) for k in self.keys) > 0
        )


def auth(app: ASGIApp, policy: AccessPolicy, ledger: Ledger) -> ASGIApp:
    shares_queue = len(set(policy.keys)) > 1

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        protocol = protocol_of(scope)
        api_key = protocol.api_key(scope)
        try:
            policy.check(scope, api_key)
        except RefusedError as error:
            return await protocol.refuse(error)(scope, receive, send)
        with ledger.open(scope, api_key if shares_queue else None):
            return await app(scope, receive, send)

    return middleware
