"""A grammar as a graph. A rule is one node wherever it is used, so recursion makes a cycle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Node:
    """A part of a grammar. Nodes are compared by identity."""

    children: list["Node"] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Character(Node):
    """Any one character in `ranges`, which are inclusive ranges of code points."""

    ranges: list[tuple[int, int]]


class Sequence(Node):
    """Its children, one after another. Without any, the empty text."""


class Choice(Node):
    """One of its children."""


class Rule(Choice):
    """A choice that has a name."""


@dataclass(eq=False, kw_only=True)
class Repeat(Node):
    """Its only child, from `min_count` to `max_count` times. None means no limit."""

    min_count: int = 0
    max_count: int | None = None


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def recursion_to_repetition(rule: Rule) -> None:
    """Rewrites `a ::= x a | y` as `a ::= x* y`.

    llama.cpp's grammars often loop this way. In an Earley parser, such as llguidance's, each turn
    of that loop would make the next one slower, until the parser gave up.
    """
    loops, exits = _split_at_tail(Choice(rule.children), rule)
    if loops and exits:
        rule.children = [Sequence([Repeat([loops]), exits])]


def _split_at_tail(node: Node, rule: Rule) -> tuple[Node | None, Node | None]:
    """`loops` and `exits`, such that `node` matches what `loops rule | exits` does."""
    if node is rule:
        return Sequence(), None
    if isinstance(node, Rule) or not node.children:
        return None, node
    if isinstance(node, Sequence):
        *head, tail = node.children
        loops, exits = _split_at_tail(tail, rule)
        if loops:
            return Sequence([*head, loops]), exits and Sequence([*head, exits])
    elif isinstance(node, Choice):
        parts = [_split_at_tail(child, rule) for child in node.children]
        if all_loops := [loops for loops, _ in parts if loops]:
            all_exits = [exits for _, exits in parts if exits]
            return Choice(all_loops), Choice(all_exits) if all_exits else None
    elif isinstance(node, Repeat) and (node.min_count, node.max_count) == (0, 1):
        loops, exits = _split_at_tail(node.children[0], rule)
        if loops:
            return loops, Repeat([exits], max_count=1) if exits else Sequence()
    return None, node
