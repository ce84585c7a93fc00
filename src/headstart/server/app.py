"""Serves each listener its own API, from one event loop, until a signal or a failed engine."""

import gc
import socket
from collections.abc import Callable, Mapping

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.server.config import Exposure
from headstart.server.middleware.connections import allowed_connections, bounded_connection
from headstart.server.middleware.stack import Front
from headstart.server.protocols.openai.app import create_app
from headstart.server.registry import Registry
from headstart.server.shutdown import GracefulServer


def single_model_app(registry: Registry, exposure: Exposure, *, on_loopback: bool) -> ASGIApp:
    (served,), front = registry, Front(exposure, registry)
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
    exposure: Exposure,
    on_ready: Callable[[], None],
    tidy: Callable[[], None],
) -> None:
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    connections = allowed_connections(exposure.max_connections)
    config = uvicorn.Config(
        dispatch,
        http=bounded_connection(exposure.read_timeout, connections),
        timeout_keep_alive=exposure.keep_alive,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
    )
    config.load()
    config.ssl = exposure.tls()
    gc.freeze()  # or a full collection would walk every imported module in mid-stream
    gc.enable()
    on_ready()
    GracefulServer(config, registry, exposure.grace, tidy).run(sockets=list(apps))
