"""TorchServe's three APIs, and which keys each one asks for."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from starlette.types import ASGIApp

from headstart.deployment.torchserve.server import ServerConfig
from headstart.server.config import HttpConfig
from headstart.server.middleware.stack import MiddlewareStack
from headstart.server.protocols.openai.app import create_app
from headstart.server.protocols.predictions.routes import Inference
from headstart.server.protocols.torchserve import gates
from headstart.server.protocols.torchserve.keys import FILE, KeyFile
from headstart.server.protocols.torchserve.management import Management
from headstart.server.protocols.torchserve.metrics import Metrics
from headstart.server.protocols.torchserve.store import Store
from headstart.server.registry import Registry

logger = logging.getLogger(__name__)

_KINDS: tuple[Literal["inference", "management"], ...] = "inference", "management"
_BEFORE_KEYS = re.compile(r"0\.\d(\.\d+)?(\D.*)?")  # archiver versions up to 0.9


class Apis:
    def __init__(
        self,
        config: ServerConfig,
        store: Store,
        registry: Registry,
        http_config: HttpConfig,
        on_loopback: Mapping[str, bool],
    ) -> None:
        """`on_loopback` has each listener's name, as `apps` then does."""
        versions = [served.deployment.archiver_version or "" for served in registry]
        is_old = bool(versions) and all(map(_BEFORE_KEYS.fullmatch, versions))
        is_private = all(each for name, each in on_loopback.items() if name != "metrics")
        keyless = config.disable_keys or (config.disable_keys is None and is_old and is_private)
        # Those that ask for TorchServe's keys. Old clients have none, but nothing may be changed
        # without one unless keys are off. Our API keys never stand in for the management key.
        is_anonymous = http_config.allow_anonymous and config.disable_keys is None
        keyed = set() if keyless or http_config.api_key or is_anonymous else {"inference"}
        if not keyless or (config.enable_model_api and not config.disable_keys):
            keyed.add("management")
        self._keys = keys = KeyFile(config.key_minutes) if keyed else None
        if keys:
            which = (
                "Requests need their keys"
                if "inference" in keyed
                else "The management API needs its key"
            )
            logger.info("%s from %s. --disable-token-auth turns that off.", which, FILE)
        elif not (config.disable_keys or http_config.api_key):
            logger.info("As in TorchServe 0.9, which made these archives, no keys are asked for.")

        front, metrics = MiddlewareStack(http_config, registry), Metrics()
        legacy = Inference(registry, "TorchServe", config.envelope)
        routes: dict[str, ASGIApp] = {
            "inference": gates.beside_openai(legacy.app, create_app(registry, front.metrics)),
            "management": Management(
                registry, front.ledger, store.register if config.enable_model_api else None, keys
            ).app,
            "metrics": metrics.app,
        }
        own_keys: dict[str, Callable[[ASGIApp], ASGIApp]] = {
            kind: partial(gates.keyed, keys=keys, kind=kind)
            for kind in _KINDS
            if keys and kind in keyed
        }
        self.apps = {
            name: front.before(
                routes[name],
                on_loopback=is_local,
                body_bytes=config.max_request_size,
                cors=config.cors,
                own_keys=own_keys.get(name),
                record=None if name == "metrics" else metrics.record,
            )
            for name, is_local in on_loopback.items()
        }

    def close(self) -> None:
        if self._keys:
            self._keys.remove()
