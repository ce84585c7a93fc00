"""Which node runs each replica that has no accelerator, and how many replicas share it."""

from collections import Counter
from collections.abc import Mapping


def place(replicas: int, cores: Mapping[str, float], before: Mapping[int, str]) -> dict[int, str]:
    """A node for each replica, given each living node's cores, which must not all be zero.

    A replica stays where it was `before` while that node lives. Each other one goes where it gets
    the most cores.
    """
    nodes = {replica: node for replica, node in before.items() if node in cores}
    load = Counter(nodes.values())
    for replica in range(replicas):
        if replica not in nodes:
            nodes[replica] = max(sorted(cores), key=lambda node: cores[node] / (load[node] + 1))
            load[nodes[replica]] += 1
    return nodes
