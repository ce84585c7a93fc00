"""One version of one model, as the routes see it."""

import random
import time
from collections.abc import Sequence

from headstart.client.engine_client import caller
from headstart.cluster.starting import start_client
from headstart.deployment.base import Capacity, Deployment
from headstart.errors import Fault, RequestError
from headstart.server.plugins import Plugins
from headstart.settings import Settings


class ServedModel:
    def __init__(
        self,
        deployment: Deployment,
        given: Settings,
        plugins: Plugins,
        url: str = "",
        reserved_bytes: int = 0,
    ) -> None:
        """Loads the model."""
        self.name, self.version, self.url = deployment.name, deployment.version, url
        self.deployment, self.plugins, self.capacity = deployment, plugins, deployment.capacity
        self.client = start_client(deployment, given, reserved_bytes)
        self.created, self.loaded_at_start = time.time(), False
        self._batch_is_fixed = "max_batch" in given.given or "max_batch" in deployment.configured
        seed = deployment.behaviour.manual_seed if deployment.behaviour else None
        self._seeds = None if seed is None else random.Random(seed)

    def next_seed(self) -> int | None:
        return self._seeds.getrandbits(63) if self._seeds else None

    def scale(self, capacity: Capacity) -> None:
        self.capacity = capacity.over(self.capacity)
        if self.capacity.max_batch and not self._batch_is_fixed:
            self.client.set_max_batch(self.capacity.max_batch)

    def check_room(self) -> None:
        limit = self.capacity.queue_size
        if not self.capacity.workers:
            raise RequestError(
                f'Model "{self.name}" has no worker to serve inference request. '
                "Please use scale workers API to add workers.",
                fault=Fault.UNAVAILABLE,
            )
        if not self.client.healthy and not self.client.failure:
            raise RequestError(
                f'Model "{self.name}" has no engine running. Try again shortly.',
                fault=Fault.UNAVAILABLE,
            )
        queued, key = self.client.queued, caller.get()
        if limit and queued >= limit:
            raise RequestError(
                f'Model "{self.name}" already has {limit} requests in its queue. '
                "Try again later, or raise --max-queue or job_queue_size.",
                fault=Fault.BUSY,
            )
        # No key may have more waiting than there is room left, so there is always some for others.
        if limit and key and min(queued, self.client.unfinished[key]) >= limit - queued:
            raise RequestError(
                f"This API key has its share of the {limit} places in the model's queue. "
                "Try again later, or raise --max-queue or job_queue_size.",
                fault=Fault.BUSY,
            )

    def processors(self, names: Sequence[str]) -> list[object]:
        return [self.plugins.processor(name) for name in names]
