"""A container's limits, from made-up trees in the forms that Linux and its runtimes give them."""

import os

import pytest

from headstart import machine

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
MIB, UNLIMITED = 2**20, 9223372036854771712


def v1(top, controllers, folder=None):
    return f"33 25 0:29 {top} /{folder or controllers} ro master:9 - cgroup cgroup rw,{controllers}"


def write_tree(root, groups, mounts, files):
    for name, content in {
        "proc/self/cgroup": groups,
        "proc/self/mountinfo": mounts,
        **files,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(f"{content}\n"))
    return root


def quota(folder, cores):
    return {f"{folder}/cpu.cfs_quota_us": cores * 1000, f"{folder}/cpu.cfs_period_us": 1000}


SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
CORES = {
    "no quota": ("0::/", V2, {"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
    "a parent's": ("0::/a/b", V2, {"sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
    "half a core": ("0::/", V2, {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
    "two threads on a core": ("0::/", V2, {SIBLINGS.format(i): i % 4 for i in range(8)}, 4),
    "RHEL 7 lists the controllers in another order": (
        "4:cpuacct,cpu:/a",
        v1("/", "cpuacct,cpu", "cpu,cpuacct"),
        quota("cpu,cpuacct/a", 1),
        1,
    ),
    "a group inside the container's own": (
        "4:cpu:/docker/x/inner",
        v1("/docker/x", "cpu"),
        quota("cpu", 5) | quota("cpu/inner", 3),
        3,
    ),
    "escapes, and a mount that is not UTF-8": (
        "4:cpu:/a\\x2db.scope",
        "1 0 8:1 / /caf\udce9 rw - ext4 /dev/a rw\n" + v1("/a\\134x2db.scope", "cpu", "c\\040g"),
        quota("c g", 2),
        2,
    ),
    "another container's group": ("4:cpu:/docker/x", v1("/docker/y", "cpu"), quota("cpu", 2), 8),
    "cpuset is not cpu": ("4:cpu:/\n3:cpuset:/", v1("/", "cpuset"), quota("cpuset", 2), 8),
    "v2 beside v1": (
        "1:name=systemd:/\n0::/a",
        V2.replace("fs/cgroup", "fs/cgroup/unified"),
        {"sys/fs/cgroup/unified/a/cpu.max": "400000 100000"},
        4,
    ),
}


@pytest.mark.parametrize("case", CORES)
def test_the_quota_is_found_where_it_is_mounted(tmp_path, monkeypatch, case):
    *tree, cores = CORES[case]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores(write_tree(tmp_path, *tree)) == cores


MEMORY = {
    "inherited from a task that the container cannot see": (
        "9:memory:/ecs/task/x",
        v1("/ecs/task/x", "memory"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": f"rss 1\nhierarchical_memory_limit {9 * MIB}\ntotal_rss 1",
        },
    ),
    "v1": ("9:memory:/a", v1("/", "memory"), {"memory/a/memory.limit_in_bytes": 9 * MIB}),
    "throttled before it is killed": (
        "0::/",
        V2,
        {"sys/fs/cgroup/memory.max": 20 * MIB, "sys/fs/cgroup/memory.high": 9 * MIB},
    ),
    "an ancestor's": (
        "0::/a/b",
        V2,
        {"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": 9 * MIB},
    ),
}


@pytest.mark.parametrize("case", MEMORY)
def test_the_least_limit_on_memory_counts(tmp_path, case):
    assert machine.usable_memory(write_tree(tmp_path, *MEMORY[case])) == 9 * MIB
