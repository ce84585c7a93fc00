"""Reads GBNF as llama.cpp does. It also takes `_` in names, and `|` at the start of a line."""

import re
import sys
from collections import defaultdict
from typing import NoReturn

from headstart.constraints.gbnf.nodes import Character, Choice, Node, Repeat, Rule, Sequence
from headstart.errors import RequestError

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_BAR = re.compile(_SPACE_AND_LINES.pattern + r"\|" + _SPACE_AND_LINES.pattern)
_END_OF_LINE = re.compile(r"[\r\n]|\Z")
_NAME = re.compile(r"[\w-]+")
_DASH_OF_RANGE = re.compile(r"-(?!\])")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_COUNTS = re.compile(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")

_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {mark: mark for mark in '\\"[]-'}
_REPETITIONS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNICODE = (0, 0xD7FF), (0xE000, sys.maxunicode)  # the surrogates between are not characters


def parse(grammar: str) -> dict[str, Rule]:
    """The rules by name. All that are used are defined, and so is `root`."""
    return _Parser(grammar).rules()


class _Parser:
    """A recursive-descent parser. `_at` is its position in the text."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: defaultdict[str, Rule] = defaultdict(Rule)
        self._first_uses = {"root": 0}

    def rules(self) -> dict[str, Rule]:
        while self._match(_SPACE_AND_LINES) and self._at < len(self._text):
            name = self._match(_NAME) or self._fail("expected the name of a rule")
            self._match(_SPACE)
            if not self._take("::="):
                self._fail("expected ::=. A rule that spans lines needs parentheses")
            self._match(_SPACE_AND_LINES)
            self._rules[name[0]].children = self._alternatives(_SPACE)  # the last definition wins
            if not self._match(_END_OF_LINE):
                self._fail("expected an item or the end of the line")
        for used, at in self._first_uses.items():
            if not self._rules[used].children:
                self._fail(f"the rule {used} is not defined. Add it", at)
        return self._rules

    def _alternatives(self, space: re.Pattern[str]) -> list[Node]:
        alternatives = [self._sequence(space)]
        while self._match(_BAR):
            alternatives.append(self._sequence(space))
        return alternatives

    def _sequence(self, space: re.Pattern[str]) -> Node:
        items = []
        while self._match(space) and (item := self._item()):
            while self._match(space) and (counts := self._repetition()):
                min_count, max_count = counts
                item = (
                    Sequence()
                    if max_count == 0
                    else Repeat([item], min_count=min_count, max_count=max_count)
                )
            items.append(item)
        return items[0] if len(items) == 1 else Sequence(items)

    def _item(self) -> Node | None:
        start = self._at
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Character(ranges=list(_UNICODE))
        if self._take("("):
            group = Choice(self._alternatives(_SPACE_AND_LINES))
            return group if self._take(")") else self._fail("expected an item or )")
        if name := self._match(_NAME):
            self._first_uses.setdefault(name[0], start)
            return self._rules[name[0]]
        if self._take("<") or self._take("!<"):
            self._fail(
                "tokens are not supported in GBNF. Put the text in quotes, or write the grammar "
                "in Lark, which has tokens",
                start,
            )
        return None

    def _repetition(self) -> tuple[int, int | None] | None:
        start = self._at
        for mark, counts in _REPETITIONS.items():
            if self._take(mark):
                return counts
        if not self._text.startswith("{", start):
            return None
        found = self._match(_COUNTS) or self._fail("expected {m}, {m,} or {m,n}")
        min_count, comma, max_count = int(found[1]), found[2], found[3]
        if max_count and int(max_count) < min_count:
            self._fail("the first count is above the second. Swap them", start)
        return min_count, int(max_count) if max_count else None if comma else min_count

    def _literal(self) -> Node:
        opening, characters = self._at - 1, list[Node]()
        while not self._take('"'):
            start, point = self._at, self._code_point(opening)
            characters.append(self._character([(point, point)], start))
        return characters[0] if len(characters) == 1 else Sequence(characters)

    def _character_class(self) -> Node:
        opening, is_negated, ranges = self._at - 1, self._take("^"), []
        while not self._take("]"):
            low = self._code_point(opening)
            high = self._code_point(opening) if self._match(_DASH_OF_RANGE) else low
            ranges.append((low, high))
        if not ranges:
            self._fail(r"the brackets are empty. Write \] for that character", opening)
        return self._character(_complement(ranges) if is_negated else ranges, opening)

    def _character(self, ranges: list[tuple[int, int]], at: int) -> Character:
        clipped = [(max(low, a), min(high, b)) for low, high in ranges for a, b in _UNICODE]
        if not (valid := [(low, high) for low, high in clipped if low <= high]):
            self._fail("this matches no Unicode character. Change or remove it", at)
        return Character(ranges=valid)

    def _code_point(self, opening: int) -> int:
        if self._at == len(self._text):
            self._fail(f"this {self._text[opening]} is never closed", opening)
        if escape := self._match(_HEX_ESCAPE):
            return int(escape[0][2:], 16)
        if self._take("\\"):
            for mark, character in _ESCAPES.items():
                if self._take(mark):
                    return ord(character)
            known = " ".join(f"\\{mark}" for mark in [*_ESCAPES, "xXX", "uXXXX", "UXXXXXXXX"])
            self._fail(f"unknown escape. Use one of {known}", self._at - 1)
        self._at += 1
        return ord(self._text[self._at - 1])

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._at += len(mark)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        lines = re.split(r"\r\n?|\n", self._text[: self._at if at is None else at])
        raise RequestError(
            f"The GBNF grammar is invalid at line {len(lines)}, column {len(lines[-1]) + 1}: "
            f"{problem}.",
            "grammar",
        )


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The gaps between the ranges, some of which may be empty."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low <= high:
            gaps.append((start, low - 1))
            start = max(start, high + 1)
    return [*gaps, (start, sys.maxunicode)]
