"""What the `cpu` backend's ops run on: an instruction set, a matrix unit and a pool of threads."""

import logging
import os
from functools import cache

from headstart import _native, machine
from headstart.errors import SettingsError

logger = logging.getLogger(__name__)

_MAX_NODES = 64  # the bits of a mask


def choose_isa(wanted: str | None) -> str:
    supported = _native.supported_isas()
    if wanted is not None and wanted not in supported:
        raise SettingsError(
            f"HEADSTART_ISA is {wanted!r}, but this processor runs only {', '.join(supported)}. "
            "Choose one of those, or unset it."
        )
    return wanted or supported[0]


def shared_runtime(wanted_isa: str | None, threads: int) -> _native.Runtime:
    """Models with the same kernels and thread count share a pool, and do not compete for cores.

    An instruction set that is asked for by name runs without a matrix unit.
    """
    isa = choose_isa(wanted_isa)
    unit = None if wanted_isa else _native.matrix_unit_for(isa)
    return _runtime(isa, unit, threads, os.getpid())


@cache
def _runtime(
    isa: str, unit: _native.MatrixUnit | None, threads: int, process: int
) -> _native.Runtime:
    """A forked child has none of its parent's threads, so the process id is a part of the key."""
    runtime = _native.Runtime(isa, threads, _spread_over_nodes(threads))
    if unit and unit.needs_trial:
        _log_trial(unit.name, runtime.try_matrix_unit(unit))
    elif unit:
        runtime.use_matrix_unit(unit)
        logger.info("%s is used", unit.name)
    return runtime


def _spread_over_nodes(threads: int) -> list[list[int]]:
    """Interleave new memory over the NUMA nodes, and give each worker the CPUs of one node.

    Neighbouring workers take each other's tasks, so they share a node. A pool that leaves cores
    free may have other processes beside it, and is left to the system.
    """
    nodes = machine.numa_nodes()
    if len(nodes) < 2 or max(nodes) >= _MAX_NODES or threads < machine.usable_cores():
        return []
    owners = [cpus for cpus in nodes.values() for _ in cpus]
    if 2 * threads < len(owners):  # a quota, rather than hyperthreads, keeps the cores few
        return []
    _native.interleave_memory(sum(1 << node for node in nodes))
    logger.info("Threads and memory are spread over %d NUMA nodes", len(nodes))
    return [owners[worker * len(owners) // threads] for worker in range(threads)]


def _log_trial(name: str, trial: _native.UnitTrial) -> None:
    if trial.same_bits:
        verdict = "is used" if trial.passed else "is left unused"
        logger.info("%s %s: it multiplies at %.1f times the speed", name, verdict, trial.speedup)
    else:
        logger.warning("%s is left unused, as it gave wrong sums. Please report this.", name)
