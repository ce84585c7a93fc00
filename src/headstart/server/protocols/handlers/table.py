"""Each built-in handler, by the name that settings give it."""

from headstart.deployment.base import HandlerName
from headstart.errors import RequestError, SettingsError
from headstart.server.protocols.handlers import torchserve
from headstart.server.protocols.handlers.base import Call, Extras, Handler, Input
from headstart.server.protocols.handlers.djl_neuron import djl_neuron
from headstart.server.protocols.handlers.lmi import lmi
from headstart.server.protocols.handlers.openai import openai
from headstart.server.protocols.options import CONSTRAINTS
from headstart.server.served_model import ServedModel

HANDLERS: dict[HandlerName, Handler] = {
    "text": torchserve.text,
    "text-json": torchserve.text_json,
    "opt": torchserve.opt,
    "neuron-batching": torchserve.neuron_batching,
    "llama": torchserve.llama,
    "vllm": openai,
    "djl-neuron": djl_neuron,
    "lmi": lmi,
    "lmi-async": lmi,
}


def check_defaults(served: ServedModel) -> None:
    """Compile a model's default options at the start, since bad ones would fail every request."""
    behaviour = served.deployment.behaviour
    if not behaviour or not behaviour.defaults or served.client.kind != "generate":
        return
    known = CONSTRAINTS | {"logits_processors"}
    try:
        if unknown := sorted(behaviour.defaults.keys() - known):
            raise RequestError(f"{unknown[0]} is no field here. Use: {', '.join(sorted(known))}.")
        Call(served, behaviour, "", None).add(Input("", [0]), Extras(), None)
    except RequestError as error:
        raise SettingsError(f"The defaults of {served.name} are invalid. {error}") from None
