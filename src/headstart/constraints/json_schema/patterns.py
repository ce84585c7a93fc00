"""Writes a schema's `pattern` as a Lark terminal.

llguidance's regexes have no look-ahead, which pydantic and Zod both write. But its terminals have
intersection (&) and complement (~), and "(?=A)B" is "(A, then anything) & B".
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import regex_to_lark

_ANY, _EMPTY = "/(?s:.*)/", '""'
_LOOK_AHEADS = "(?=", "(?!"
_MAX_TERMINAL_LENGTH = 100_000  # each branch of a group repeats what follows the group
_LITERAL_PREFIX = re.compile(r"\^([\w :/@#-]*)(?![*?{])")

_PIECE = re.compile(
    r"""(?P<atom>
        \\[pPxu]\{[^{}]*\} | \\x.. | \\u.... | \\.
        | \[ \^? (?: \\. | [^\]\\] )*+ \]?
        | \( (?: \?[:=!] | \?P?<\w+> )?
        | .
    )(?P<quantifier> (?: [*+?] | \{\d+(?:,\d*)?\} ) \?? )?""",
    re.VERBOSE | re.DOTALL,
)


class _Item(NamedTuple):
    """An atom or a group of a regex, with its quantifier."""

    text: str
    is_plain: bool  # it holds no anchor and no look-ahead
    opening: str = ""  # of a group
    branches: "tuple[list[_Item], ...]" = ()
    quantifier: str = ""


def has_look_ahead(pattern: str) -> bool:
    return any(piece["atom"] in _LOOK_AHEADS for piece in _PIECE.finditer(pattern))


def literal_prefix(pattern: str) -> str:
    """Text that every match starts with, such as "x-" for `^x-.+`. It may be empty."""
    found = _LITERAL_PREFIX.match(pattern)
    return found[1] if found and "|" not in pattern else ""


def as_terminal(pattern: str) -> str:
    """Matches each text in which the pattern is found. Raises ValueError if Lark cannot."""
    branches, _ = _parse(_PIECE.finditer(pattern), in_group=False)
    return _either(
        _sequence(items, _ANY, at_start=True)
        if _is_anchored(items)
        else f"{_ANY} ({_sequence(items, _ANY, at_start=False)})"
        for items in branches
    )


def _parse(
    pieces: Iterator[re.Match[str]], *, in_group: bool
) -> tuple[tuple[list[_Item], ...], str]:
    """The branches up to the end of a group or of the pattern, and the group's quantifier."""
    branches: list[list[_Item]] = [[]]
    for piece in pieces:
        atom, quantifier = piece["atom"], piece["quantifier"] or ""
        if quantifier and atom[0] in "(|^$":
            raise ValueError("flags and look-behind are not supported here")
        if atom == ")" and in_group:
            return tuple(branches), quantifier
        if atom == "|":
            branches.append([])
        elif atom[0] == "(":
            inner, quantifier = _parse(pieces, in_group=True)
            text = "|".join("".join(item.text for item in items) for items in inner)
            plain = atom not in _LOOK_AHEADS and all(i.is_plain for items in inner for i in items)
            branches[-1].append(_Item(f"(?:{text}){quantifier}", plain, atom, inner, quantifier))
        else:
            branches[-1].append(_Item(piece[0], is_plain=atom not in ("^", "$")))
    if in_group:
        raise ValueError("a group is not closed")
    return tuple(branches), ""


def _is_anchored(items: list[_Item]) -> bool:
    if not items or items[0].quantifier or items[0].opening == "(?!":
        return False
    first = items[0]
    return first.text == "^" or (bool(first.branches) and all(map(_is_anchored, first.branches)))


def _sequence(items: list[_Item], rest: str, *, at_start: bool) -> str:
    """Matches the items and then `rest`, which runs to the end of the text."""
    count = next((index for index, item in enumerate(items) if not item.is_plain), len(items))
    if count:
        regex = regex_to_lark("".join(item.text for item in items[:count]), use_ascii="dw")
        return f"/{regex}/ ({_sequence(items[count:], rest, at_start=False)})"
    if not items:
        return rest
    first = items[0]
    is_assertion = not first.opening or first.opening in _LOOK_AHEADS
    rest = _sequence(items[1:], rest, at_start=at_start and is_assertion)
    if first.text == "^":
        if not at_start:
            raise ValueError("^ is supported only at the start")
        return rest
    if first.text == "$":
        return _EMPTY if rest == _ANY else f"({rest}) & {_EMPTY}"
    if first.quantifier not in ("", "?") or (first.quantifier and is_assertion):
        raise ValueError("a look-ahead or an anchor in a repeated group is not supported")
    if is_assertion:
        ahead = _either(_sequence(each, _ANY, at_start=at_start) for each in first.branches)
        return f"({rest}) & {'~' if first.opening == '(?!' else ''}({ahead})"
    branches = (*first.branches, []) if first.quantifier else first.branches
    return _either(_sequence(each, rest, at_start=at_start) for each in branches)


def _either(terminals: Iterator[str]) -> str:
    terminal = " | ".join(terminals)
    if len(terminal) > _MAX_TERMINAL_LENGTH:
        raise ValueError("it has too many branches with a look-ahead")
    return terminal
