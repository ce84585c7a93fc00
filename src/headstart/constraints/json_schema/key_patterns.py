"""The patterns of an object's `patternProperties`, and the keys that match them."""

from collections.abc import Iterable

from headstart.constraints.json_schema import patterns, scalars
from headstart.constraints.json_schema.scalars import Scalar


class KeyPatterns:
    """A key that the model chooses may match one pattern only, which gives its value's schema.

    If each pattern ruled out all the others, the grammar would grow with the square of their
    number. Most begin with literal text, which shows that they cannot overlap.
    """

    def __init__(self, terminals: dict[str, Scalar]) -> None:
        self.terminals = terminals  # by pattern
        self._prefixes = {pattern: patterns.literal_prefix(pattern) for pattern in terminals}

    def matched_by(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The patterns that each name matches."""
        matched: dict[str, list[str]] = {name: [] for name in names}
        for pattern, prefix in self._prefixes.items():
            if candidates := [name for name in matched if name.startswith(prefix)]:
                for name in filter(scalars.matcher(self.terminals[pattern]), candidates):
                    matched[name].append(pattern)
        return matched

    def key_matching_only(self, pattern: str | None, names: list[str]) -> Scalar:
        """A key that matches this pattern, if one is given, and no other pattern or name."""
        prefix = "" if pattern is None else self._prefixes[pattern]
        demands = [
            f"{'' if other == pattern else '~'}({self.terminals[other].lark})"
            for other, other_prefix in self._prefixes.items()
            if prefix.startswith(other_prefix) or other_prefix.startswith(prefix)
        ]
        if names:
            demands.append(f"~({' | '.join(map(scalars.literal, names))})")
        return scalars.quoted(" & ".join(demands))
