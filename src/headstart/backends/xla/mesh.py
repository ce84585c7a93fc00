"""The device mesh for tensor parallelism: builds sharded arrays, and compiles programs."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from headstart import machine
from headstart.errors import SettingsError

AXIS = "ranks"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS)  # along an array's first axis
SHARDED_COLUMNS = PartitionSpec(None, AXIS)


def count_accelerators() -> int:
    if machine.accelerator():  # asking starts JAX, after which its number of CPU devices is fixed
        with suppress(RuntimeError):  # as when another process holds the device
            return sum(each.platform != "cpu" for each in jax.local_devices())
    return 0


class Mesh:
    def __init__(self, tp_size: int) -> None:
        if tp_size > max(1, jax.config.jax_num_cpu_devices):
            with suppress(RuntimeError):  # if JAX has started
                jax.config.update("jax_num_cpu_devices", tp_size)
        self.devices = jax.local_devices()[:tp_size]
        if len(self.devices) < tp_size:
            raise SettingsError(
                f"tensor_parallel is {tp_size}, but JAX has {len(self.devices)} devices. Lower it "
                f"or, on a CPU, set JAX_NUM_CPU_DEVICES={tp_size} before JAX starts."
            )
        self._mesh = jax.sharding.Mesh(np.array(self.devices), (AXIS,))
        _enable_compilation_cache()

    def stacked(self, shards: Iterable[Any]) -> jax.Array:
        """Concatenate the ranks' shards into one array, with each on its own device."""
        held = [jax.device_put(*each) for each in zip(shards, self.devices, strict=True)]
        rows, *rest = held[0].shape
        shape, sharding = (len(held) * rows, *rest), NamedSharding(self._mesh, SHARDED)
        return jax.make_array_from_single_device_arrays(shape, sharding, held)

    def compile(
        self,
        run: Callable[..., Any],
        specs: Any,
        out_specs: Any,
        *examples: Any,
        in_place: bool = False,
    ) -> Callable[..., Any]:
        """Compile `run`, which sees one rank's shards. `in_place` donates its first argument."""
        spread = jax.shard_map(
            run, mesh=self._mesh, in_specs=specs, out_specs=out_specs, check_vma=False
        )
        shardings = tuple(NamedSharding(self._mesh, spec) for spec in specs)
        jitted = jax.jit(spread, in_shardings=shardings, donate_argnums=(0,) * in_place)
        compiled: Callable[..., Any] = jitted.lower(*examples).compile()
        return compiled


def _enable_compilation_cache() -> None:
    """Use JAX's own cache, whose keys cover the program, the compiler and the devices."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", os.fspath(machine.cache_folder() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
