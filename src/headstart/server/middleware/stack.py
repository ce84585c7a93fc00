"""What stands before every listener's routes."""

from collections.abc import Callable, Mapping
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headstart.server.config import HttpConfig
from headstart.server.ledger import Ledger
from headstart.server.metrics import Metrics
from headstart.server.middleware import gate
from headstart.server.middleware.access import Access
from headstart.server.middleware.limits import DEFAULT_BODY_BYTES
from headstart.server.middleware.request_log import Recorder, observed
from headstart.server.registry import Registry
from headstart.server.sites import pattern_for


class MiddlewareStack:
    def __init__(self, http_config: HttpConfig, registry: Registry) -> None:
        self.http_config, self.ledger = http_config, Ledger(http_config.max_request_memory)
        self.metrics = Metrics(registry, self.ledger)

    def before(
        self,
        app: ASGIApp,
        *,
        on_loopback: bool,
        only_openai: bool = False,
        body_bytes: int = DEFAULT_BODY_BYTES,
        cors: Mapping[str, Any] | None = None,
        own_keys: Callable[[ASGIApp], ASGIApp] | None = None,
        record: Recorder | None = None,
    ) -> ASGIApp:
        """The flags beat `body_bytes` and `cors`. `own_keys` takes the place of the API keys."""
        http_config = self.http_config
        if http_config.allowed_origin or not cors:
            cors = {
                "allow_origins": http_config.allowed_origin,
                "allow_methods": ["*"],
                "allow_headers": ["*"],
                "expose_headers": ["x-request-id", "retry-after"],
            }
        keys = [] if own_keys else http_config.api_key
        access = Access(keys, http_config.allowed_host, cors["allow_origins"], on_loopback)

        most = http_config.max_body or body_bytes
        app = gate.limit_body(app, most, http_config.read_timeout, only_openai=only_openai)
        app = gate.shutdown_503(app, only_openai=only_openai)
        app = gate.auth(
            own_keys(app) if own_keys else app, access, self.ledger, only_openai=only_openai
        )
        if cors["allow_origins"]:  # outside the keys, since a browser's preflight has none
            app = CORSMiddleware(app, allow_origin_regex=pattern_for(cors["allow_origins"]), **cors)
        return observed(app, self.metrics, record)
