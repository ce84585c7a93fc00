"""The middleware, from the outside in: log, CORS, auth, shutdown, body limit, skimming, routes.

Auth comes before the body limit, so that no body is read from a client that may not call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server.config import HttpConfig
from headstart.server.ledger import Ledger
from headstart.server.metrics import Metrics
from headstart.server.middleware.auth import AccessPolicy, auth
from headstart.server.middleware.body_limit import DEFAULT_MAX_BODY, body_limit
from headstart.server.middleware.request_log import Recorder, log_requests
from headstart.server.middleware.shutdown_503 import shutdown_503
from headstart.server.middleware.skimming import REPORT_HEADER, SKIPPED_HEADER, skimming
from headstart.server.protocols.base import Protocol, ProtocolApps, protocol_of
from headstart.server.registry import Registry
from headstart.server.sites import pattern_for


class MiddlewareStack:
    """Wraps the routes of each listener. All listeners share its ledger and its metrics."""

    def __init__(self, http_config: HttpConfig, registry: Registry) -> None:
        self._config, self.ledger = http_config, Ledger(http_config.max_request_memory)
        self.metrics = Metrics(registry, self.ledger)

    def wrap(
        self,
        apps: ProtocolApps,
        *,
        on_loopback: bool,
        max_body: int = DEFAULT_MAX_BODY,
        cors: Mapping[str, Any] | None = None,
        key_auth: Callable[[ASGIApp], ASGIApp] | None = None,
        record: Recorder | None = None,
    ) -> ASGIApp:
        """One listener's app. The flags override `max_body` and `cors`.

        `key_auth` is a middleware that takes the place of the API keys.
        """
        config = self._config
        if config.allowed_origin or not cors:
            cors = {
                "allow_origins": config.allowed_origin,
                "allow_methods": ["*"],
                "allow_headers": ["*"],
                "expose_headers": ["x-request-id", "retry-after", SKIPPED_HEADER, REPORT_HEADER],
            }
        keys = [] if key_auth else config.api_key
        policy = AccessPolicy(keys, config.allowed_host, cors["allow_origins"], on_loopback)

        async def routes(scope: Scope, receive: Receive, send: Send) -> None:
            await apps[protocol_of(scope)](scope, receive, send)

        app = body_limit(skimming(routes), config.max_body or max_body, config.read_timeout)
        app = shutdown_503(app)
        app = auth(key_auth(app) if key_auth else app, policy, self.ledger)
        if cors["allow_origins"]:  # outside auth, since a browser's preflight has no key
            app = CORSMiddleware(app, allow_origin_regex=pattern_for(cors["allow_origins"]), **cors)
        return _choose_protocol(log_requests(app, self.metrics, record), list(apps))


def _choose_protocol(app: ASGIApp, protocols: Sequence[Protocol]) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        owners = (each for each in protocols if each.owns_path(scope["path"]))
        scope["protocol"] = next(owners, protocols[-1])
        await app(scope, receive, send)

    return middleware
