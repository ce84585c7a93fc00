"""A server launched as TorchServe: its models from the store, and its three APIs."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headstart.deployment.base import Behaviour, Capacity, Deployment
from headstart.deployment.opening import open_deployment
from headstart.deployment.store import archive_at, models_at_start
from headstart.deployment.torchserve_server import ServerConfig, Version
from headstart.server.handlers.table import HANDLERS, check_defaults
from headstart.server.legacy import gates
from headstart.server.legacy.inference import Inference
from headstart.server.legacy.keys import FILE, KeyFile
from headstart.server.legacy.management import Management, Registration
from headstart.server.legacy.metrics import Metrics
from headstart.server.loader import Loader
from headstart.server.openai.app import create_app
from headstart.server.registry import Registry
from headstart.server.served import Served

logger = logging.getLogger(__name__)

_BEFORE_KEYS = re.compile(r"0\.\d(\.\d+)?(\D.*)?")  # archiver versions up to 0.9


class Store:
    def __init__(self, config: ServerConfig, loader: Loader, registry: Registry) -> None:
        self._config, self._loader, self._registry = config, loader, registry

    def load_at_start(self) -> None:
        for url, name in models_at_start(self._config):
            with self._open(url, name, trusted=True) as deployment:
                served = self._load(deployment, url, Capacity(), Capacity())
            served.loaded_at_start = True
            self._registry.add(served)
            if self._listed(deployment).default_version:
                self._registry.set_default(served)

    @contextmanager
    def apis(self, *, on_loopback: bool) -> Iterator[dict[str, ASGIApp]]:
        """By the name of their listeners."""
        config, registry, metrics = self._config, self._registry, Metrics()
        versions = [served.deployment.archiver_version or "" for served in registry]
        is_old = bool(versions) and all(map(_BEFORE_KEYS.fullmatch, versions))
        keyless = config.disable_keys or (config.disable_keys is None and is_old and on_loopback)
        # Old clients have no key. But nothing may be changed without one, unless keys are off.
        guards_management = not keyless or (config.enable_model_api and not config.disable_keys)
        keys = KeyFile(config.key_minutes) if guards_management else None

        legacy = Inference(registry, "TorchServe", config.envelope)
        inference = gates.beside_openai(legacy.app, create_app(registry))
        register = self._register if config.enable_model_api else None
        management: ASGIApp = Management(registry, register, keys).app
        if keys:
            management = gates.keyed(management, keys, "management")
            inference = inference if keyless else gates.keyed(inference, keys, "inference")
            which = "The management API needs its key" if keyless else "Requests need their keys"
            logger.info("%s from %s. --disable-token-auth turns that off.", which, FILE)
        elif not config.disable_keys:
            logger.info("As in TorchServe 0.9, which made these archives, no keys are asked for.")
        try:
            yield {
                "inference": self._gated(inference, metrics),
                "management": self._gated(management, metrics),
                "metrics": metrics.app,
            }
        finally:
            if keys:
                keys.remove()

    def _gated(self, app: ASGIApp, metrics: Metrics) -> ASGIApp:
        app = gates.limited(app, self._config.max_request_size)
        if self._config.cors["allow_origins"]:
            app = CORSMiddleware(app, **self._config.cors)  # type: ignore[arg-type]
        return gates.observed(app, metrics.record)

    def _register(self, asked: Registration) -> Served:
        stronger = Capacity(
            batch_size=asked.batch_size,
            max_batch_delay=asked.max_batch_delay,
            response_timeout=asked.response_timeout,
        )
        with self._open(asked.url, asked.model_name, trusted=False) as deployment:
            if asked.handler in HANDLERS and deployment.behaviour:  # or else it names code
                behaviour = replace(
                    deployment.behaviour, handler=asked.handler, reason="its registration says so"
                )
                deployment = replace(deployment, behaviour=behaviour)
            return self._load(
                deployment, asked.url, stronger, Capacity(min_workers=asked.initial_workers)
            )

    @contextmanager
    def _open(self, url: str, name: str | None, *, trusted: bool) -> Iterator[Deployment]:
        with (
            archive_at(url, self._config, trusted=trusted) as path,
            open_deployment(str(path)) as found,
        ):
            if found.behaviour is None:
                behaviour = Behaviour(handler="text", reason="it has no configuration")
                found = replace(found, name=Path(found.name).name, behaviour=behaviour)
            yield replace(found, name=name or found.name)

    def _load(
        self, deployment: Deployment, url: str, stronger: Capacity, weaker: Capacity
    ) -> Served:
        self._registry.check_free(deployment.name, deployment.version)
        capacity = stronger.over(deployment.capacity).over(self._listed(deployment).capacity)
        capacity = capacity.over(weaker).over(self._config.capacity)
        taken = sum(other.runner.sizes.reserved_bytes for other in self._registry)
        served = self._loader.load(replace(deployment, capacity=capacity), url, taken)
        check_defaults(served)
        return served

    def _listed(self, deployment: Deployment) -> Version:
        versions = (self._config.snapshot | self._config.models).get(deployment.name, {})
        return versions.get(deployment.version) or Version()
