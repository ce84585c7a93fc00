"""Which model a request to the OpenAI API is for."""

from fastapi import Request

from headstart.server.protocols import lora
from headstart.server.registry import Registry
from headstart.server.served_model import ServedModel


def chosen(request: Request, name: str | None) -> ServedModel:
    """A path under /predictions names the model itself, and DJL's clients may send any name."""
    registry: Registry = request.app.state.registry
    found, version = request.scope.get("model") or (name, None)
    behaviours = [served.deployment.behaviour for served in registry]
    if len(behaviours) == 1 and behaviours[0] and behaviours[0].protocol == "DJL":
        found = None
    served = registry.find(found, version)
    lora.check_headers(request.headers)
    lora.check_model_name(served, name)
    return served


def with_room(request: Request, name: str | None) -> ServedModel:
    served = chosen(request, name)
    request.scope["visit"].model = served.name
    served.check_room()
    return served
