"""Serves each listener its own API, from one event loop."""

import gc
import socket
from collections.abc import Callable, Mapping

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from headstart.deployment.base import MAX_REQUEST_SIZE
from headstart.server.openai.app import create_app
from headstart.server.registry import Registry

_GRACE_SECONDS = 25  # container runtimes send SIGKILL 30 s after SIGTERM


def single_model_app(registry: Registry) -> ASGIApp:
    (served,) = registry
    if (behaviour := served.deployment.behaviour) is None:
        return create_app(registry)
    from headstart.server.handlers.table import check_defaults
    from headstart.server.legacy import gates
    from headstart.server.legacy.inference import Inference

    check_defaults(served)
    both = gates.beside_openai(Inference(registry, behaviour.protocol).app, create_app(registry))
    return gates.observed(gates.limited(both, MAX_REQUEST_SIZE[behaviour.protocol]), None)


def serve(apps: Mapping[socket.socket, ASGIApp], on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the running requests."""
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    config = uvicorn.Config(
        dispatch,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    gc.freeze()  # or a full collection would walk every imported module in mid-stream
    gc.enable()
    on_ready()
    uvicorn.Server(config).run(sockets=list(apps))
