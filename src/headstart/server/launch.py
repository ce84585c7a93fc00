"""The two ways to start: with one model, or as TorchServe with a model store.

Ports are opened before anything slow happens, so that a taken one is reported at once.
"""

import json
import logging
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headstart.errors import SettingsError
from headstart.server import doorman
from headstart.server.config import HttpConfig
from headstart.server.listener import address_of, is_loopback, listen, url_of

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from headstart.deployment.base import HandlerName
    from headstart.deployment.torchserve.server import ServerConfig
    from headstart.server.loader import Loader
    from headstart.server.preload import Preload
    from headstart.server.registry import Registry

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_KEYS_OF_FLAGS = {"models": "load_models", "disable_token_auth": "disable_token_authorization"}


@dataclass(frozen=True)
class Launch:
    host: str | None
    port: int | None
    plugins: list[str]
    preload: list[Path]
    handler: "HandlerName | None"
    defaults: str | None
    settings: Mapping[str, object]
    http_config: HttpConfig
    on_ready: Callable[[], None]

    def serve_model(self, model: str) -> None:
        with ExitStack() as stack:
            port = 8080 if self.port is None else self.port
            host = address_of(self.host or _LOOPBACK)
            self.http_config.check_address(host)
            listener = stack.enter_context(listen(host, port))
            with doorman.minding([listener], self.http_config.tls()):
                from headstart.deployment.opening import open_deployment
                from headstart.server.registry import Registry

                loader, preloads = self._loader(), self._preloads()
                registry = stack.enter_context(closing(Registry()))
                with open_deployment(model, djl_variables=True) as deployment:
                    # Packing releases the GIL, so the web framework can be imported meanwhile.
                    importer = threading.Thread(target=import_module, args=["headstart.server.app"])
                    importer.start()
                    registry.add(loader.load(deployment))
                importer.join()
                from headstart.server import app

                routes = app.single_model_app(
                    registry, self.http_config, on_loopback=is_loopback(listener)
                )
                for preload in preloads:
                    preload.run(registry)
            self._serve(registry, {listener: routes}, stack)

    def serve_store(self, flags: dict[str, Any]) -> None:
        from headstart.deployment.torchserve.server import read_server_config
        from headstart.settings import Given

        file, flags["models"] = flags.pop("ts_config"), ",".join(flags["models"] or ())
        del flags["ncs"]
        given = {
            _KEYS_OF_FLAGS.get(name, name): Given(value, f"--{name.replace('_', '-')}")
            for name, value in flags.items()
            if value
        }
        config = read_server_config(file, given)
        with ExitStack() as stack:
            listeners = self._listeners(config, stack)
            with doorman.minding(list(listeners.values()), self.http_config.tls()):
                from headstart.server.protocols.torchserve.apis import Apis
                from headstart.server.protocols.torchserve.store import Store
                from headstart.server.registry import Registry

                registry = stack.enter_context(closing(Registry()))
                store, preloads = Store(config, self._loader(), registry), self._preloads()
                store.load_at_start()
                for preload in preloads:
                    preload.run(registry)
                on_loopback = {name: is_loopback(each) for name, each in listeners.items()}
                apis = stack.enter_context(
                    closing(Apis(config, store, registry, self.http_config, on_loopback))
                )
            for name, listener in listeners.items():
                logger.info("%s API at %s", name.title(), self._url_of(listener))
            apps = {each: apis.apps[name] for name, each in listeners.items()}
            self._serve(registry, apps, stack)

    def _serve(
        self, registry: "Registry", apps: Mapping[socket.socket, "ASGIApp"], stack: ExitStack
    ) -> None:
        """The first listener is that of inference."""
        from headstart.server import app

        names = ", ".join(served.name for served in registry.defaults) or "no model yet"
        url = self._url_of(next(iter(apps)))
        logger.info("Serving %s at %s/v1, and a playground at %s", names, url, url)
        app.serve(apps, registry, self.http_config, self.on_ready, stack.close)

    def _url_of(self, listener: socket.socket) -> str:
        return url_of(listener, tls=bool(self.http_config.tls_cert))

    def _listeners(self, config: "ServerConfig", stack: ExitStack) -> dict[str, socket.socket]:
        port = config.inference.port if self.port is None else self.port
        addresses = {
            "inference": (self.host or config.inference.host, port),
            "management": config.management or (_LOOPBACK, port and 8081),
        }
        if config.serves_metrics:
            addresses["metrics"] = config.metrics or (_LOOPBACK, port and 8082)
        listeners: dict[str, socket.socket] = {}
        for name, (host, port) in addresses.items():
            if any(each.getsockname()[1] == port for each in listeners.values()):
                logger.warning(
                    "The %s API is off: it needs a port of its own in %s_address.", name, name
                )
            else:
                setting = "--port" if name == "inference" else f"{name}_address"
                listeners[name] = stack.enter_context(listen(host, port, setting))
        return listeners

    def _preloads(self) -> list["Preload"]:
        if not self.preload:
            return []
        from headstart.server.preload import read_preloads

        return [each for path in self.preload for each in read_preloads(path)]

    def _loader(self) -> "Loader":
        from headstart.server.loader import Loader
        from headstart.server.plugins import Plugins
        from headstart.settings import Settings

        try:
            defaults = None if self.defaults is None else {**json.loads(self.defaults)}
        except (ValueError, TypeError):
            raise SettingsError(
                '--defaults is not a JSON object. Write it as {"guided_choice": ["yes", "no"]}.'
            ) from None
        return Loader(
            Settings.resolve(**self.settings),
            Plugins(self.plugins),
            self.handler,
            defaults,
            self.http_config.max_queue,
        )
