"""Serves each listener its own API, from one event loop, until a signal or a failed engine."""

import gc
import socket
from collections.abc import Callable, Mapping

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server.config import HttpConfig
from headstart.server.middleware.connections import allowed_connections, bounded_connection
from headstart.server.middleware.stack import MiddlewareStack
from headstart.server.protocols.openai.app import create_app
from headstart.server.registry import Registry
from headstart.server.shutdown import GracefulServer


def single_model_app(registry: Registry, http_config: HttpConfig, *, on_loopback: bool) -> ASGIApp:
    (served,), front = registry, MiddlewareStack(http_config, registry)
    openai = create_app(registry, front.metrics)
    if (behaviour := served.deployment.behaviour) is None:
        return front.before(openai, on_loopback=on_loopback, only_openai=True)
    from headstart.server.protocols.handlers.table import check_defaults
    from headstart.server.protocols.predictions.routes import Inference
    from headstart.server.protocols.torchserve import gates

    check_defaults(served)
    both = gates.beside_openai(Inference(registry, behaviour.protocol).app, openai)
    return front.before(both, on_loopback=on_loopback)


def serve(
    apps: Mapping[socket.socket, ASGIApp],
    registry: Registry,
    http_config: HttpConfig,
    on_ready: Callable[[], None],
    tidy: Callable[[], None],
) -> None:
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    connections = allowed_connections(http_config.max_connections)
    config = uvicorn.Config(
        dispatch,
        http=bounded_connection(http_config.read_timeout, connections),
        timeout_keep_alive=http_config.keep_alive,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
    )
    config.load()
    config.ssl = http_config.tls()
    gc.freeze()  # or a full collection would walk every imported module in mid-stream
    gc.enable()
    on_ready()
    GracefulServer(config, registry, http_config.grace, tidy).run(sockets=list(apps))
