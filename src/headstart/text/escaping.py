"""Marks the places where a request's text could spell a control token, so that they stay text.

One character of each such place is replaced by a code before the template runs, and put back
afterwards with a note of its position. The code is all digits, so that it survives tojson, repr and
changes of case. Data without such a place reaches the template unchanged.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, Self

_SECRET = str(10**15 + secrets.randbelow(9 * 10**15))
_CODE = re.compile(rf"{_SECRET}(\d{{7}})")


class ChatText(str):
    """A rendered chat. A token that covers one of the `escaped` positions is a request's data."""

    __slots__ = ("escaped",)
    escaped: Sequence[int]

    def __new__(cls, text: str, escaped: Sequence[int] = ()) -> Self:
        self = super().__new__(cls, text)
        self.escaped = escaped
        return self

    def masked(self) -> str:
        """With NUL at each escaped position, so that only the template's tokens can be found."""
        bounds = pairwise([-1, *self.escaped, len(self)])
        return "\0".join(self[before + 1 : after] for before, after in bounds)

    def part(self, start: int, end: int) -> "ChatText":
        inside = self.escaped[bisect_left(self.escaped, start) : bisect_left(self.escaped, end)]
        return ChatText(self[start:end], [position - start for position in inside])

    def split_around(self, marks: Collection[str]) -> Iterator["ChatText"]:
        """The marks that the template wrote, and the text between them."""
        done = 0
        for found in re.finditer("|".join(map(re.escape, marks)), self.masked()):
            yield from (self.part(done, found.start()), self.part(*found.span()))
            done = found.end()
        yield self.part(done, len(self))


def unescape(text: str) -> ChatText:
    parts, positions, length = _CODE.split(text), [], 0
    for index in range(1, len(parts), 2):
        length += len(parts[index - 1])
        positions.append(length)
        parts[index], length = chr(int(parts[index])), length + 1
    return ChatText("".join(parts), positions)


class Escaper:
    """Finds control tokens in data, and the parts of one that a template could put together.

    `literals` are all the strings in the template. `separators` are those that it removes from a
    text or splits a text at.
    """

    def __init__(
        self, tokens: Collection[str], literals: Collection[str], separators: Collection[str]
    ) -> None:
        self._openers = {token[0] for token in tokens}
        # Each pattern matches only a first character, so that overlapping tokens are all found.
        whole = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(tokens))
        self._whole = re.compile("|".join(whole) or "(?!)")

        # A token's beginning can be completed by what follows the text, or follows a separator.
        self._beginnings = {token[:cut] for token in tokens for cut in range(1, len(token))}
        self._max_length = max(map(len, tokens), default=0)
        longest_first = sorted(separators, key=len, reverse=True)
        either = "|".join(map(re.escape, longest_first))
        self._separator = re.compile(f"({either})") if separators else None

        # A template's '<' + name + '>' can be completed by data.
        endings = {literal[-size:] for literal in literals for size in range(1, self._max_length)}
        started = endings & self._beginnings
        rests = {
            token[len(text) :] for text in started for token in tokens if token.startswith(text)
        }
        rests.discard("")
        self._rest = re.compile(_any_of(rests)) if rests else None
        self._middles = {rest[:cut] for rest in rests for cut in range(1, len(rest))}
        self._literals = literals

    def escape(self, value: Any) -> Any:
        """A copy with every string escaped, keys included."""
        match value:
            case str():
                if self._rest and value not in self._literals:
                    value = self._escape_start(value, self._rest)
                for opener in self._openers:
                    if opener in value:
                        value = self._whole.sub(lambda found: _code(found[0]), value)
                        return self._escape_ends(value)
            case {}:
                return {self.escape(key): self.escape(item) for key, item in value.items()}
            case [*items]:
                return [self.escape(item) for item in items]
        return value

    def _escape_start(self, text: str, rest: re.Pattern[str]) -> str:
        word = text.strip()
        completes_token = word in self._middles or rest.match(word)
        return text.replace(word[0], _code(word[0]), 1) if completes_token else text

    def _escape_ends(self, text: str) -> str:
        parts = self._separator.split(text) if self._separator else [text]
        parts[::2] = map(self._escape_end, parts[::2])
        return "".join(parts)

    def _escape_end(self, text: str) -> str:
        end = len(text.rstrip())
        for at in range(end - 1, max(end - self._max_length, -1), -1):
            if text[at] in self._openers and text[at:end] in self._beginnings:
                return text[:at] + _code(text[at]) + text[at + 1 :]
        return text


def _code(character: str) -> str:
    return f"{_SECRET}{ord(character):07}"


def _by_first(words: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in groupby(sorted(words), lambda word: word[0]):
        yield first, [word[1:] for word in group]


def _any_of(words: Collection[str]) -> str:
    """A pattern shaped as a trie, since `re` would try a thousand reserved tokens one by one."""
    if len(words) == 1 or "" in words:
        return re.escape(min(words))
    branches = (re.escape(first) + _any_of(rests) for first, rests in _by_first(words))
    return f"(?:{'|'.join(branches)})"
