"""TorchServe's inference, management and metrics APIs, and which keys each one asks for."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from starlette.types import ASGIApp

from headstart.deployment.torchserve.server import ServerConfig
from headstart.server.app import inference_apps
from headstart.server.config import HttpConfig
from headstart.server.middleware.stack import MiddlewareStack
from headstart.server.protocols.base import ProtocolApps
from headstart.server.protocols.predictions.protocol import PREDICTIONS
from headstart.server.protocols.torchserve.keys import FILE, KeyFile
from headstart.server.protocols.torchserve.management import Management
from headstart.server.protocols.torchserve.metrics import TorchServeMetrics
from headstart.server.protocols.torchserve.store import Store
from headstart.server.protocols.torchserve.token_auth import token_auth
from headstart.server.registry import Registry

logger = logging.getLogger(__name__)

_Api = Literal["inference", "management"]
_VERSION_WITHOUT_KEYS = re.compile(r"0\.\d(\.\d+)?(\D.*)?")  # of the archiver: up to 0.9


class Apis:
    """The app of each API, and the key file that they share.

    `on_loopback` and `apps` both go by the name of the API.
    """

    def __init__(
        self,
        config: ServerConfig,
        store: Store,
        registry: Registry,
        http_config: HttpConfig,
        on_loopback: Mapping[str, bool],
    ) -> None:
        with_keys = _apis_with_keys(config, registry, http_config, on_loopback)
        self._keys = keys = KeyFile(config.key_minutes) if with_keys else None
        _log_keys(with_keys, config, http_config)
        key_auth: dict[str, Callable[[ASGIApp], ASGIApp]] = {
            api: partial(token_auth, keys=keys, kind=api) for api in with_keys if keys
        }

        stack, metrics = MiddlewareStack(http_config, registry), TorchServeMetrics()
        register = store.register if config.enable_model_api else None
        routes: dict[str, ProtocolApps] = {
            "inference": inference_apps(registry, stack.metrics, "TorchServe", config.envelope),
            "management": {PREDICTIONS: Management(registry, stack.ledger, register, keys).app},
            "metrics": {PREDICTIONS: metrics.app},
        }
        self.apps = {
            api: stack.wrap(
                routes[api],
                on_loopback=on_loopback[api],
                max_body=config.max_request_size,
                cors=config.cors,
                key_auth=key_auth.get(api),
                record=None if api == "metrics" else metrics.record,
            )
            for api in on_loopback
        }

    def close(self) -> None:
        if self._keys:
            self._keys.remove()


def _apis_with_keys(
    config: ServerConfig,
    registry: Registry,
    http_config: HttpConfig,
    on_loopback: Mapping[str, bool],
) -> set[_Api]:
    """The APIs that ask for TorchServe's keys.

    Clients of old archives send none, so on loopback those need none to predict. Changing the
    models always takes the management key, unless keys are off: an API key never replaces it.
    """
    versions = [served.deployment.archiver_version or "" for served in registry]
    is_old = bool(versions) and all(map(_VERSION_WITHOUT_KEYS.fullmatch, versions))
    is_private = all(each for api, each in on_loopback.items() if api != "metrics")
    is_keyless = config.disable_keys or (config.disable_keys is None and is_old and is_private)
    is_anonymous = http_config.allow_anonymous and config.disable_keys is None
    apis: set[_Api] = set()
    if not (is_keyless or http_config.api_key or is_anonymous):
        apis.add("inference")
    if not is_keyless or (config.enable_model_api and not config.disable_keys):
        apis.add("management")
    return apis


def _log_keys(with_keys: set[_Api], config: ServerConfig, http_config: HttpConfig) -> None:
    if with_keys:
        is_all = "inference" in with_keys
        need = "Requests need their keys" if is_all else "The management API needs its key"
        logger.info("%s from %s. --disable-token-auth turns that off.", need, FILE)
    elif not (config.disable_keys or http_config.api_key):
        logger.info("As in TorchServe 0.9, which made these archives, no keys are asked for.")
