"""Starts or joins Ray, and makes the actors. Nothing else imports it."""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import cloudpickle
from ray._private import node, ray_constants

from headstart import machine
from headstart.checkpoint.base import Source
from headstart.cluster.replica import Replica
from headstart.deployment.base import Deployment
from headstart.errors import EngineError, SettingsError
from headstart.settings import Settings

ActorError = ray.exceptions.RayError

_ACCELERATORS = {"GPU": "torch", "TPU": "xla", "neuron_cores": "xla"}  # by Ray's names for them
_connecting = threading.Lock()


class Actors:
    """Makes a deployment's replicas, each with its part of the cluster."""

    def __init__(self, deployment: Deployment, settings: Settings, taken: int) -> None:
        _connect(settings.ray_address)
        nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
        self._options = _accelerators(settings, nodes)
        neighbours = -(-settings.replicas // len(nodes))
        model = deployment.unpacked_from or _absolute(deployment.source)
        self._arguments = model, settings, neighbours, taken

    def make(self) -> tuple[Any, Any]:
        """A handle, and a reference to the outcome of its start."""
        # It reserves no cores, so that a few more replicas than cores is slow rather than stuck.
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **self._options}
        threads = {"max_concurrency": 4, "concurrency_groups": {"news": 1}}
        actor: Any = ray.remote(**threads, **options)(Replica).remote()
        return actor, actor.start.remote(*self._arguments)

    @staticmethod
    def await_start(outcome: Any) -> Any:
        """Ray itself would wait for ever for a node, even when it has lost them all."""
        while ray.is_initialized() and any(each["Alive"] for each in ray.nodes()):
            with suppress(ray.exceptions.GetTimeoutError):
                return ray.get(outcome, timeout=5)
        raise EngineError("Ray has no node left. Start it again, or the server if Ray was its own.")

    @staticmethod
    def collect(actor: Any, timeout: float) -> Any:
        """On a thread of the actor's own, which no burst of grammars to compile can hold up."""
        return ray.get(actor.collect.options(concurrency_group="news").remote(), timeout=timeout)

    # Once Ray has shut down, any other call would start a new one, with none of our settings.
    is_connected = staticmethod(ray.is_initialized)
    wait_for = staticmethod(ray.get)
    kill = staticmethod(ray.kill)
    pickle = staticmethod(cloudpickle.dumps)


def _connect(address: str | None) -> None:
    with _connecting, ExitStack() as stack:
        if ray.is_initialized():
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if threading.current_thread() is threading.main_thread():  # Ray puts in its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address := address or os.environ.get("RAY_ADDRESS"):
            try:
                ray.init(address, logging_level="warning")
            except (ConnectionError, ValueError) as error:
                raise SettingsError(
                    f"Cannot join the Ray cluster at {address} ({error}). Check ray_address."
                ) from None
        else:
            _start_locally(stack)


def _start_locally(stack: ExitStack) -> None:
    """On loopback, and without the dashboard's process.

    Ray starts that even when told to have no dashboard, and it then asks three clouds' metadata
    services where it is, even with usage reports off. There is no setting for either.
    """
    stack.enter_context(patch.object(node.Node, "start_api_server"))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    stack.enter_context(patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
    ray.init(
        "local",
        num_cpus=machine.usable_cores(),
        object_store_memory=2**30,  # only logits ever pass through it
        include_dashboard=False,
        logging_level="warning",
    )


def _accelerators(settings: Settings, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """What each replica reserves. Raises rather than wait for devices that the cluster lacks."""
    for kind, backend in _ACCELERATORS.items():
        counts = [int(each.get(kind, 0)) for each in nodes]
        if not any(counts) or settings.backend not in (None, backend):
            continue
        each = min(settings.tensor_parallel, max(counts))
        free = int(ray.available_resources().get(kind, 0)) // each
        if (room := min(free, sum(count // each for count in counts))) < settings.replicas:
            raise SettingsError(
                f"replicas is {settings.replicas}, but the cluster has room for {room} with {each} "
                f"of Ray's {kind} each. Lower it or tensor_parallel, or use the cpu backend."
            )
        return {"num_gpus": each} if kind == "GPU" else {"resources": {kind: each}}
    return {}


def _absolute(source: Source) -> Source:
    is_local = os.path.exists(path := os.path.expanduser(source.model))
    return replace(source, model=str(Path(path).absolute())) if is_local else source
