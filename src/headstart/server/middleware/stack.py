"""What stands before every listener's routes."""

from collections.abc import Callable, Mapping
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headstart.server.config import Exposure
from headstart.server.metrics import Metrics
from headstart.server.middleware import gate
from headstart.server.middleware.access import Access
from headstart.server.middleware.limits import USUAL_BODY_BYTES
from headstart.server.middleware.request_log import Recorder, observed
from headstart.server.registry import Registry
from headstart.server.sites import pattern_for


class Front:
    def __init__(self, exposure: Exposure, registry: Registry) -> None:
        self.exposure, self.metrics = exposure, Metrics(registry)

    def before(
        self,
        app: ASGIApp,
        *,
        on_loopback: bool,
        only_openai: bool = False,
        body_bytes: int = USUAL_BODY_BYTES,
        cors: Mapping[str, Any] | None = None,
        own_keys: Callable[[ASGIApp], ASGIApp] | None = None,
        record: Recorder | None = None,
    ) -> ASGIApp:
        """The flags beat `body_bytes` and `cors`. `own_keys` takes the place of the API keys."""
        exposure = self.exposure
        if exposure.allowed_origin or not cors:
            cors = {
                "allow_origins": exposure.allowed_origin,
                "allow_methods": ["*"],
                "allow_headers": ["*"],
                "expose_headers": ["x-request-id", "retry-after"],
            }
        keys = [] if own_keys else exposure.api_key
        access = Access(keys, exposure.allowed_host, cors["allow_origins"], on_loopback)

        most = exposure.max_body or body_bytes
        app = gate.limiting(app, most, exposure.read_timeout, only_openai=only_openai)
        app = gate.excusing(app, only_openai=only_openai)
        app = gate.admitting(own_keys(app) if own_keys else app, access, only_openai=only_openai)
        if cors["allow_origins"]:  # outside the keys, since a browser's preflight has none
            app = CORSMiddleware(app, allow_origin_regex=pattern_for(cors["allow_origins"]), **cors)
        return observed(app, self.metrics, record)
