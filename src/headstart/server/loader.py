"""Loads the models of a launch, with what its command line says for all of them."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headstart.deployment.base import Behaviour, Capacity, Deployment, HandlerName
from headstart.errors import SettingsError
from headstart.server.plugins import Plugins
from headstart.server.served_model import ServedModel
from headstart.settings import Settings

logger = logging.getLogger(__name__)

_DEFAULT_QUEUE = 1024


@dataclass(frozen=True)
class Loader:
    settings: Settings
    plugins: Plugins
    handler: HandlerName | None = None
    defaults: dict[str, Any] | None = None
    max_queue: int | None = None

    def load(self, deployment: Deployment, url: str = "", reserved_bytes: int = 0) -> ServedModel:
        capacity = Capacity(queue_size=self.max_queue).over(deployment.capacity)
        deployment = replace(
            deployment, capacity=capacity.over(Capacity(queue_size=_DEFAULT_QUEUE))
        )
        behaviour = deployment.behaviour
        if self.handler:
            if behaviour is None:  # its name has to fit in a path
                name = Path(deployment.name).resolve().name
                deployment = replace(deployment, name=name, aliases=(deployment.name,))
            chosen = Behaviour(handler=self.handler, reason="")
            behaviour = replace(
                behaviour or chosen, handler=self.handler, reason="--handler says so"
            )
        if behaviour is None:
            if self.defaults is not None:
                raise SettingsError(
                    "--defaults is for TorchServe's and DJL's routes. Add --handler."
                )
            return ServedModel(deployment, self.settings, self.plugins, url, reserved_bytes)

        if self.defaults is not None:
            behaviour = replace(behaviour, defaults=self.defaults)
        logger.info(
            "%s gets the built-in %s handler '%s' (%s), and no code of its own is run. "
            "--handler chooses another.",
            deployment.name,
            behaviour.protocol,
            behaviour.handler,
            behaviour.reason,
        )
        return ServedModel(
            replace(deployment, behaviour=behaviour),
            self.settings,
            self.plugins,
            url,
            reserved_bytes,
        )
