"""Starts a deployment's model: in this process, or as replicas."""

import os

from headstart.client.engine_client import EngineClient
from headstart.deployment.base import Deployment
from headstart.imports import require
from headstart.loader.loading import make_input_processor, make_renderer, open_with_settings
from headstart.settings import Settings


def has_replicas(settings: Settings) -> bool:
    return settings.replicas > 1 or bool(settings.ray_address)


def start_client(deployment: Deployment, given: Settings, reserved_bytes: int = 0) -> EngineClient:
    """`reserved_bytes` is the memory that other models hold."""
    settings = deployment.settings(given)
    if not has_replicas(settings):
        return EngineClient.in_this_process(deployment.source, settings, reserved_bytes)
    require("ray", "Running replicas")
    for name in ("RAY_DEDUP_LOGS", "RAY_COLOR_PREFIX"):  # which Ray reads as it is imported
        os.environ.setdefault(name, "0")
    from headstart.cluster.actors import Actors
    from headstart.cluster.replica_pool import ReplicaPool

    # Templates, tokens and every check stay here, so that a bad request never reaches a replica.
    checkpoint, fitted = open_with_settings(deployment.source, settings)
    input_processor = make_input_processor(checkpoint, make_renderer(checkpoint, fitted), fitted)
    pool = ReplicaPool(Actors(deployment, settings, reserved_bytes), settings)
    input_processor.renderer.context = pool.context
    return EngineClient(input_processor, pool, settings, pool.sizes)
