"""Starts a deployment's model: in this process, or as replicas."""

import os

from headstart.client.engine_client import Runner
from headstart.deployment.base import Deployment
from headstart.imports import require
from headstart.loader.loading import make_intake, open_fitted, read_prompts
from headstart.settings import Settings


def has_replicas(settings: Settings) -> bool:
    return settings.replicas > 1 or bool(settings.ray_address)


def start_runner(deployment: Deployment, given: Settings, taken: int = 0) -> Runner:
    """`taken` is the memory that other models hold."""
    settings = deployment.settings(given)
    if not has_replicas(settings):
        return Runner.in_this_process(deployment.source, settings, taken)
    require("ray", "Running replicas")
    for name in ("RAY_DEDUP_LOGS", "RAY_COLOR_PREFIX"):  # which Ray reads as it is imported
        os.environ.setdefault(name, "0")
    from headstart.cluster.actors import Actors
    from headstart.cluster.replica_pool import Fleet

    # Templates, tokens and every check stay here, so that a bad request never reaches a replica.
    checkpoint, fitted = open_fitted(deployment.source, settings)
    intake = make_intake(checkpoint, read_prompts(checkpoint, fitted), fitted)
    fleet = Fleet(Actors(deployment, settings, taken), settings)
    intake.prompts.context = fleet.context
    return Runner(intake, fleet, settings, fleet.sizes)
