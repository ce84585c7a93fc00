"""What this process may use of the machine. A container's limits count, not the host's size."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The least of physical cores, affinity and CPU quota.

    A second thread on a core shares its vector units, and threads that spin past a quota are all
    stalled until the next period.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    for group in _control_groups(root, "cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if all(word.isdigit() for word in words):
            limits.append(int(words[0]) // int(words[1]))
    return max(1, min(limits))


def usable_memory(root: Path = Path("/")) -> int:
    """The least of physical memory and the control groups' limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def processor_name() -> str:
    """With its family and model numbers, since virtual machines often hide the rest."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE))
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, in cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            group = PurePosixPath(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
