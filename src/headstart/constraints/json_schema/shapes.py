"""Works out which values satisfy several parts of a schema at once, one level at a time."""

import json
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from headstart.constraints.json_schema import patterns, scalars
from headstart.constraints.json_schema.document import TYPES, Document, Part, Parts
from headstart.constraints.json_schema.key_patterns import KeyPatterns
from headstart.constraints.json_schema.scalars import Impossible, Scalar
from headstart.errors import RequestError

_MAX_STEPS = 200_000  # alternatives multiply where several anyOf describe one value
_MAX_SEARCH_DEPTH = 40  # levels below a value at which it can still turn out to be impossible


class Union(NamedTuple):
    """A value that satisfies any one of the branches."""

    branches: list[Parts]
    source: Part  # the anyOf or oneOf


class Array(NamedTuple):
    """The items that an array may have, and how many."""

    first_items: list[Parts]
    other_items: Parts
    min_count: int
    max_count: int | None


class Object(NamedTuple):
    """The members that an object may have, and how many."""

    required: dict[str, Parts]
    optional: dict[str, Parts]
    others: list[tuple[Scalar | Parts, Parts]]  # keys of the model's choosing, and their values
    min_count: int
    max_count: int | None


Shape = Union | Array | Object | Scalar | Impossible


class Shapes:
    """Computes and caches the shapes of one document's values."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[Parts, list[Shape]] = {}
        self._possible: set[Parts] = set()
        self._steps = 0

    def of(self, parts: Parts) -> list[Shape]:
        """A value satisfies the parts if it has any of these shapes."""
        self._steps += 1 + len(parts)
        if self._steps > _MAX_STEPS:
            raise RequestError("It has too many alternatives. Use fewer anyOf and oneOf.")
        if parts not in self._known:
            self._known[parts] = self._compute(parts)
        return self._known[parts]

    def obstacle(self, parts: Parts, within: tuple[Parts, ...] = ()) -> str | None:
        """The keyword that leaves the parts no value, and its place. None if they have one."""
        if parts in self._possible or len(within) > _MAX_SEARCH_DEPTH:
            return None
        if parts in within:  # a value that would have to hold itself
            return f"$ref to {parts[0].path}"
        causes = [self.obstacle_in(shape, (*within, parts)) for shape in self.of(parts)]
        if all(causes):
            return causes[0] if causes else _excluding_every_type(parts)
        self._possible.add(parts)
        return None

    def obstacle_in(self, shape: Shape, within: tuple[Parts, ...] = ()) -> str | None:
        match shape:
            case Impossible(cause):
                return cause
            case Union(branches, source):
                cause = f"{next(iter(source.keywords))} at {source.path}"
                return None if any(not self.obstacle(b, within) for b in branches) else cause
            case Array(first_items, other_items, min_count):
                needed = [*first_items, other_items][:min_count]
            case Object(required):
                needed = list(required.values())
            case _:
                return None
        return next(filter(None, (self.obstacle(each, within) for each in needed)), None)

    def check_exclusive(self, union: Union) -> None:
        """Give up a oneOf whose branches overlap: a grammar cannot count those that match."""
        if "oneOf" not in union.source.keywords or self._is_discriminated(union.branches):
            return
        pairs = combinations(union.branches, 2)
        if any(not self.obstacle(self._document.flatten(a + b)) for a, b in pairs):
            self._document.give_up("oneOf", union.source.path, "a value could fit two branches")

    def _is_discriminated(self, branches: list[Parts]) -> bool:
        """Whether constants tell the branches apart, so that no pair of them has to be tried."""
        if _have_disjoint_enums(branches):
            return True
        shapes = [shape for branch in branches for shape in self.of(branch)]
        objects = [shape.required for shape in shapes if isinstance(shape, Object)]
        return len(objects) == len(shapes) and any(
            _have_disjoint_enums([members.get(name, ()) for members in objects])
            for name in next(iter(objects), ())
        )

    def _compute(self, parts: Parts) -> list[Shape]:
        for index, part in enumerate(parts):
            if (branches := part.keywords.get("anyOf", part.keywords.get("oneOf"))) is not None:
                each = [(*parts[:index], branch, *parts[index + 1 :]) for branch in branches]
                return [Union(list(map(self._document.flatten, each)), part)]
        shapes: list[Shape | None] = []
        for kind in _common_types(parts):
            if kind == "object":
                shapes.append(self._object(parts))
            elif kind == "array":
                shapes.append(self._array(parts))
            else:
                shapes.append(scalars.of_type(kind, parts, self._document))
        return [shape for shape in shapes if shape is not None]

    def _array(self, parts: Parts) -> Array | Impossible:
        def item(index: int) -> Parts:
            found = []
            for part in parts:
                first = part.keywords.get("prefixItems", ())
                found.append(first[index] if index < len(first) else part.keywords.get("items"))
            return self._document.flatten(filter(None, found))

        min_count = max(_values(parts, "minItems"), default=0)
        max_count = min(_values(parts, "maxItems"), default=None)
        if max_count is not None and min_count > max_count:
            return Impossible(f"minItems at {_path_of(parts, 'minItems')}")
        count = max(map(len, _values(parts, "prefixItems")), default=0)
        return Array([item(index) for index in range(count)], item(count), min_count, max_count)

    def _object(self, parts: Parts) -> Object | Impossible:
        flatten = self._document.flatten
        needed = dict.fromkeys(name for names in _values(parts, "required") for name in names)
        listed = dict.fromkeys(name for names in _values(parts, "properties") for name in names)
        min_count = max(_values(parts, "minProperties"), default=0)
        max_count = min(_values(parts, "maxProperties"), default=None)
        if max_count is not None and max(min_count, len(needed)) > max_count:
            return Impossible(f"maxProperties at {_path_of(parts, 'maxProperties')}")
        is_closed = _is_closed(parts, listed, needed, min_count)

        key = self._key(parts)
        if enums := _values(key, "enum"):
            listed |= dict.fromkeys(name for name in enums[0] if isinstance(name, str))
            is_closed = True
        key_patterns = self._key_patterns(parts)
        matched = key_patterns.matched_by(listed | needed)
        members = {}
        for name in listed | needed:
            if key and not self._allows_key(key, name):
                if name in needed:
                    return Impossible(f"propertyNames at {_path_of(parts, 'propertyNames')}")
                continue
            members[name] = flatten(_describing(parts, name, matched[name]))

        others: list[tuple[Scalar | Parts, Parts]] = []
        for pattern in () if is_closed else (None, *key_patterns.terminals):
            value = flatten(_describing(parts, None, [pattern]))
            if _common_types(value):
                names = [name for name in members if pattern is None or pattern in matched[name]]
                others.append((self._other_key(key, names, key_patterns, pattern), value))
        if others and min_count > len(needed) + 1:
            self._document.give_up(
                "minProperties",
                _path_of(parts, "minProperties"),
                "keys that are not required could repeat",
            )
            min_count = len(needed) + 1
        if not others and min_count > len(members):
            return Impossible(f"minProperties at {_path_of(parts, 'minProperties')}")
        required = {name: value for name, value in members.items() if name in needed}
        optional = {name: value for name, value in members.items() if name not in needed}
        return Object(required, optional, others, min_count, max_count)

    def _key(self, parts: Parts) -> Parts:
        """What propertyNames asks of a key, besides that it is a string."""
        key = self._document.flatten(_values(parts, "propertyNames"))
        key = tuple(part for part in key if part.keywords != _STRING.keywords)
        return (_STRING, *key) if key else ()

    def _allows_key(self, key: Parts, name: str) -> bool:
        exactly = (*key, Part(key[-1].path, {"enum": [name]}))
        text = json.dumps(name, ensure_ascii=False)
        return not self.obstacle(exactly) and all(
            scalars.matcher(shape)(text) for shape in self.of(exactly) if isinstance(shape, Scalar)
        )

    def _key_patterns(self, parts: Parts) -> KeyPatterns:
        terminals = {}
        for part in parts:
            for pattern in part.keywords.get("patternProperties", ()):
                try:
                    terminal = Scalar(patterns.as_terminal(pattern), is_terminal=True)
                    problem = scalars.compile_error(terminal)
                except ValueError as error:
                    problem = str(error)
                if problem:
                    self._document.give_up("patternProperties", part.path, problem)
                else:
                    terminals[pattern] = terminal
        return KeyPatterns(terminals)

    def _other_key(
        self, key: Parts, names: list[str], key_patterns: KeyPatterns, pattern: str | None
    ) -> Scalar | Parts:
        """A key that is not among the names, and matches this pattern and no other."""
        if not names and not key_patterns.terminals:
            return key or (_STRING,)
        if key:
            reason = "beside other keywords about keys, only an enum is supported"
            self._document.give_up("propertyNames", key[-1].path.rpartition("/")[0], reason)
        if not key_patterns.terminals:
            return scalars.key_other_than(names)
        return key_patterns.key_matching_only(pattern, names)


_STRING = Part("#", {"type": ["string"]})


def _values(parts: Parts, keyword: str) -> list[Any]:
    return [part.keywords[keyword] for part in parts if keyword in part.keywords]


def _path_of(parts: Parts, keyword: str) -> str:
    return next(part.path for part in parts if keyword in part.keywords)


def _have_disjoint_enums(values: list[Parts]) -> bool:
    enums = [_values(parts, "enum") for parts in values]
    constants = [constant for each in enums if each for constant in each[0]]
    return all(enums) and len(set(constants)) == len(constants)


def _common_types(parts: Parts) -> list[str]:
    if _values(parts, "not"):
        return []
    kinds = set(TYPES) - ({"array", "object"} if _values(parts, "enum") else set())
    for named in _values(parts, "type"):
        kinds &= {*named, "integer"} if "number" in named else set(named)
    if "number" in kinds:
        kinds.remove("integer")
    return [kind for kind in TYPES if kind in kinds]


def _excluding_every_type(parts: Parts) -> str:
    keyword = next(each for each in ("not", "enum", "type") if _values(parts, each))
    return f"{keyword} at {_path_of(parts, keyword)}"


def _is_closed(
    parts: Parts, listed: dict[str, None], needed: dict[str, None], min_count: int
) -> bool:
    """An object that lists its properties gets no others, or a model may invent keys without end.

    That is not so if the schema says anything that suggests further keys.
    """
    return (
        len(_values(parts, "properties")) == 1
        and not _values(parts, "additionalProperties") + _values(parts, "patternProperties")
        and needed.keys() <= listed.keys()
        and len(listed) >= max(min_count, 1)
    )


def _describing(parts: Parts, name: str | None, matched: Sequence[str | None]) -> list[Part]:
    """The schemas of a key's value, given its name if it is listed, and the patterns it matches."""
    found = []
    for part in parts:
        by_name, by_pattern = (
            part.keywords.get(k, {}) for k in ("properties", "patternProperties")
        )
        own = [by_name[name]] if name in by_name else []
        own += [by_pattern[pattern] for pattern in matched if pattern in by_pattern]
        found += own or _values((part,), "additionalProperties")
    return found
