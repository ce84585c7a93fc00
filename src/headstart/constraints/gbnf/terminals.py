"""Decides which parts of a grammar can be terminals in llguidance.

llama.cpp parses one character at a time. llguidance first cuts the text into terminals, which are
regexes, and computes a mask much faster inside one. But its lexer is greedy and never goes back: it
ends a terminal only at a byte that no terminal can go on with. As a terminal, `[a-z]+` would take
all of "running", and leave nothing for an "ing" that follows it.

Text moves from one character to the next by a *step*: to the next child of a sequence, or round a
repetition. The step is the lexer's if that sequence or repetition is within a terminal, and
otherwise the parser's. No match is lost as long as the two never compete for the same byte. So:

- what is recursive is the parser's;
- so is any step that competes with one of the parser's;
- so is whatever contains a node of the parser's.

All the rest are terminals. At worst these are single characters, which is always right.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from headstart.constraints.gbnf.nodes import Character, Choice, Node, Repeat, Sequence, reachable

# The search for competing steps can take exponential time. It is given up after a second or two.
_MAX_WORK = 1_000_000


class _TooMuchWorkError(Exception):
    pass


def find_terminals(root: Node) -> set[Node]:
    """The nodes that are terminals, or within one."""
    graph = _Graph(root)
    regular = graph.bottom_up(lambda node: len(node.children))  # those that reach no cycle
    if root in regular:
        return regular
    try:
        competing = graph.competing_steps()
    except _TooMuchWorkError:
        with_steps: set[Node] = {n for n in graph.nodes if isinstance(n, Sequence | Repeat)}
        competing = defaultdict(set, {root: with_steps})
    parsed = reachable(
        (node for node in graph.nodes if node not in regular),
        lambda node: [*competing[node], *(parent for parent, _ in graph.places[node])],
    )
    return regular.difference(parsed)


class _Graph:
    """A grammar's nodes, with links from each to its parents."""

    def __init__(self, root: Node) -> None:
        self._root, self._work = root, 0
        self.nodes = reachable([root], lambda node: node.children)
        # Where each node is used: the parent, and the index among its children.
        self.places: defaultdict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            for index, child in enumerate(node.children):
                self.places[child].append((node, index))
        self._nullable = self.bottom_up(_nullable_children_needed)

    def bottom_up(self, needed: Callable[[Node], int]) -> set[Node]:
        """The nodes with a property that a node has once `needed` of its children have it."""
        missing = {node: needed(node) for node in self.nodes}

        def parents_that_get_it(node: Node) -> Iterator[Node]:
            for parent, _ in self.places[node]:
                missing[parent] -= 1
                if missing[parent] == 0:
                    yield parent

        return set(reachable([n for n in self.nodes if not missing[n]], parents_that_get_it))

    def competing_steps(self) -> defaultdict[Node, set[Node]]:
        """Links the nodes whose steps can take the same byte after the same text.

        This is the subset construction: a state holds the places where the latest character may
        have matched. It ignores counts, and which rule called which, so it errs towards competing.
        """
        competing: defaultdict[Node, set[Node]] = defaultdict(set)
        waiting = [[(self._root, self._root)]]  # the first character is the parser's to choose
        seen: set[frozenset[Node]] = set()
        while waiting:
            for steps in self._by_byte(waiting.pop()):
                one, *others = {owner for owner, _ in steps}
                for other in others:
                    competing[one].add(other)
                    competing[other].add(one)
                if (state := frozenset(character for _, character in steps)) not in seen:
                    seen.add(state)
                    waiting.append(self._steps_after(state))
        return competing

    def _steps_after(self, state: Iterable[Node]) -> list[tuple[Node, Node]]:
        """Each step as the sequence or repetition that owns it, and the node that it enters."""
        steps: list[tuple[Node, Node]] = []

        def parents_that_may_end(node: Node) -> Iterator[Node]:
            for parent, index in self.places[node]:
                self._spend(1)
                if isinstance(parent, Sequence):
                    following = self._leading(parent, index + 1)
                    steps.extend((parent, child) for child in following)
                    if following and following[-1] not in self._nullable:
                        continue
                elif isinstance(parent, Repeat) and parent.max_count != 1:
                    steps.append((parent, node))
                yield parent

        reachable(state, parents_that_may_end)
        return steps

    def _by_byte(self, steps: list[tuple[Node, Node]]) -> set[tuple[tuple[Node, Node], ...]]:
        """Follows each step to the characters that it may match, and groups those by byte.

        The lexer decides at a character's first byte, so to it "é" and "è" begin alike.
        """
        by_byte = defaultdict(list)
        for owner, entered in steps:
            for node in reachable([entered], self._leading):
                if isinstance(node, Character):
                    first_bytes = _first_bytes(node.ranges)
                    self._spend(len(first_bytes))
                    for byte in first_bytes:
                        by_byte[byte].append((owner, node))
        return set(map(tuple, by_byte.values()))

    def _leading(self, node: Node, start: int = 0) -> list[Node]:
        """The children, from `start` on, in which the next character may be."""
        end = len(node.children)
        if isinstance(node, Sequence):
            required = (i for i in range(start, end) if node.children[i] not in self._nullable)
            end = next(required, end) + 1
        leading = node.children[start:end]
        self._spend(1 + len(leading))
        return leading

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise _TooMuchWorkError


def _nullable_children_needed(node: Node) -> int:
    """How many of a node's children have to match the empty text for it to do so."""
    if isinstance(node, Character | Choice):
        return 1
    return min(node.min_count, 1) if isinstance(node, Repeat) else len(node.children)


def _first_bytes(ranges: list[tuple[int, int]]) -> set[int]:
    ends = ((chr(low).encode()[0], chr(high).encode()[0]) for low, high in ranges)
    return {byte for low, high in ends for byte in range(low, high + 1)}
