"""A server launched as TorchServe: its models from the store, and its three APIs."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from headstart.cluster.starting import has_replicas
from headstart.deployment.base import Behaviour, Capacity, Deployment
from headstart.deployment.opening import open_deployment
from headstart.deployment.torchserve.server import ServerConfig, Version
from headstart.deployment.torchserve.store import archive_at, models_at_start
from headstart.server.loader import Loader
from headstart.server.protocols.handlers.table import HANDLERS, check_defaults
from headstart.server.protocols.torchserve.management import Registration
from headstart.server.registry import Registry
from headstart.server.served_model import ServedModel

logger = logging.getLogger(__name__)


class Store:
    def __init__(self, config: ServerConfig, loader: Loader, registry: Registry) -> None:
        self._config, self._loader, self._registry = config, loader, registry

    def load_at_start(self) -> None:
        for url, name in models_at_start(self._config):
            with ExitStack() as archive, self._open(url, name, archive, trusted=True) as deployment:
                served = self._load(deployment, url, archive, Capacity(), Capacity())
            served.loaded_at_start = True
            self._registry.add(served)
            if self._listed(deployment).default_version:
                self._registry.set_default(served)

    def register(self, asked: Registration) -> ServedModel:
        stronger = Capacity(
            batch_size=asked.batch_size,
            max_batch_delay=asked.max_batch_delay,
            response_timeout=asked.response_timeout,
        )
        with (
            ExitStack() as archive,
            self._open(asked.url, asked.model_name, archive, trusted=False) as deployment,
        ):
            if asked.handler in HANDLERS and deployment.behaviour:  # or else it names code
                behaviour = replace(
                    deployment.behaviour, handler=asked.handler, reason="its registration says so"
                )
                deployment = replace(deployment, behaviour=behaviour)
            weaker = Capacity(min_workers=asked.initial_workers)
            return self._load(deployment, asked.url, archive, stronger, weaker)

    @contextmanager
    def _open(
        self, url: str, name: str | None, archive: ExitStack, *, trusted: bool
    ) -> Iterator[Deployment]:
        """Closing `archive` deletes what was downloaded."""
        path = archive.enter_context(archive_at(url, self._config, trusted=trusted))
        with open_deployment(str(path)) as found:
            if found.behaviour is None:
                behaviour = Behaviour(handler="text", reason="it has no configuration")
                found = replace(found, name=Path(found.name).name, behaviour=behaviour)
            yield replace(found, name=name or found.name)

    def _load(
        self,
        deployment: Deployment,
        url: str,
        archive: ExitStack,
        stronger: Capacity,
        weaker: Capacity,
    ) -> ServedModel:
        self._registry.check_free(deployment.name, deployment.version)
        capacity = stronger.over(deployment.capacity).over(self._listed(deployment).capacity)
        capacity = capacity.over(weaker).over(self._config.capacity)
        deployment = replace(deployment, capacity=capacity)
        served = self._loader.load(deployment, url, self._registry.reserved_bytes)
        check_defaults(served)
        if has_replicas(self._loader.settings):  # each unpacks it again whenever it restarts
            weakref.finalize(served.client, archive.pop_all().close)
        return served

    def _listed(self, deployment: Deployment) -> Version:
        versions = (self._config.snapshot | self._config.models).get(deployment.name, {})
        return versions.get(deployment.version) or Version()
