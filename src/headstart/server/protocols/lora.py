"""Refuses a request that names a LoRA adapter, which would otherwise get the base model."""

from collections.abc import Mapping

from headstart.errors import RequestError
from headstart.server.protocols.field_names import EFFECTS
from headstart.server.served_model import ServedModel

_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_REMEDY = EFFECTS["adapters"].remedy


def check_headers(headers: Mapping[str, str]) -> None:
    if headers.get(_HEADER):
        raise RequestError(f"The header {_HEADER} is not supported here. {_REMEDY}")


def check_model_name(served: ServedModel, name: str | None) -> None:
    """vLLM's clients pick an adapter by the field `model`."""
    if served.deployment.behaviour and name in served.deployment.behaviour.adapters:
        raise RequestError(f"{name} is a LoRA adapter, which is not supported. {_REMEDY}", "model")
