"""Puts a model's parts together."""

import logging

from headstart.backends.cpu.backend import CpuBackend
from headstart.checkpoint.locate import locate
from headstart.engine.intake import Intake
from headstart.engine.prompts import Prompts
from headstart.errors import SettingsError
from headstart.model.config import read_config
from headstart.model.weights import Model, read_model
from headstart.sampling.params import read_defaults
from headstart.settings import Settings

logger = logging.getLogger(__name__)


def load(name: str, settings: Settings) -> tuple[Model, Intake, CpuBackend]:
    logger.info("Loading %s", name)
    folder = locate(name, vet=read_config)
    model = read_model(folder)
    context = settings.context or model.config.context
    if context > model.config.context:
        raise SettingsError(
            f"context is {context}, but the model has positions for {model.config.context} "
            "tokens. Choose at most that."
        )
    backend = CpuBackend(model, settings, context)

    # The scheduler relies on any one request fitting in the pool.
    room = backend.pages * backend.page_tokens
    if context > room:
        if settings.context:
            raise SettingsError(
                f"context is {context}, but the K/V pool holds {room} tokens. "
                "Lower context, or raise kv_tokens."
            )
        logger.warning("The context is limited to %d tokens by the K/V pool (kv_tokens).", room)
    prompts = Prompts(folder, model.config.vocab_size, min(context, room))
    defaults = read_defaults(folder)
    intake = Intake(prompts, defaults, isa=backend.isa, speculation=settings.speculation)
    return model, intake, backend
