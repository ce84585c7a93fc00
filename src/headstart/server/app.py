"""The ASGI app of a server with one model: its protocols, inside the middleware stack."""

from starlette.types import ASGIApp

from headstart.server.config import HttpConfig
from headstart.server.middleware.stack import MiddlewareStack
from headstart.server.protocols.openai.app import create_app
from headstart.server.registry import Registry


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
