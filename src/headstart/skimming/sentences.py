"""Finds lines and sentences, in any script. Every range is trimmed, and indexes the whole text."""

import re
from collections.abc import Iterator

Range = tuple[int, int]

_MOST_LINES = 200_000
_CLOSERS = "\"'\u201d\u2019\u00bb)\\]\u300d\u300f\uff09"
# Latin stops need a space after them. Those of CJK, Devanagari, Arabic, Armenian, Ethiopic,
# Myanmar and Khmer do not. Inside a JSON string, a line ends with a backslash and an n. In HTML,
# a block ends with its tag.
_STOP = re.compile(
    rf"[.!?\u2026][{_CLOSERS}]{{0,3}}(?:\[\d{{1,3}}\]){{0,4}}(?=\s)"
    rf"|[\u3002\uff01\uff1f\u0964\u061f\u06d4\u0589\u1362\u104b\u17d4][{_CLOSERS}]{{0,3}}"
    r"|\\n(?=[A-Z#*-])|</(?:p|li|tr|div|h[1-6])>"
)
_ABBREVIATION = re.compile(
    r"(?<![\w\u00b0'])(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Rev|Nos?|Fig|Vol|Art|Sec|vs?|cf|ca?|pp?"
    r"|al|approx|e\.g|i\.e)\Z|(?:^|\n)[ \t]*\w{1,2}\Z"
)
_VISIBLE = re.compile(r"\S")


def lines(text: str, start: int, end: int) -> Iterator[Range]:
    """The lines that are not blank. Where there are very many, short ones are joined."""
    breaks = text.count("\n", start, end) + text.count("\r", start, end)
    least = (end - start) // _MOST_LINES if breaks > 2 * _MOST_LINES else 0
    for line in re.compile(rf"\S.{{0,{least}}}[^\r\n]*", re.S).finditer(text, start, end):
        yield line.start(), line.start() + len(line[0].rstrip())


def sentences(text: str, start: int, end: int, shortest: int = 0) -> Iterator[Range]:
    """The sentences of a paragraph. One with under `shortest` characters joins the next."""
    position = start + shortest
    while stop := _STOP.search(text, position, end):
        position = stop.end()
        following = _VISIBLE.search(text, position, end)
        if not following:
            break
        if stop[0][0] == "." and (
            following[0].islower()
            or _ABBREVIATION.search(text[max(start, stop.start() - 8) : stop.start()])
        ):
            continue
        yield start, position
        start = following.start()
        position = start + shortest
    yield start, end


def windows(text: str, start: int, end: int, longest: int) -> Iterator[Range]:
    """Divides a range evenly into pieces of at most `longest`, at a clause or a word if it can."""
    while end - start > longest:
        pieces = -((start - end) // longest)
        aim = start + (end - start) // pieces
        low, high = (start + aim) // 2 + 1, min(aim + longest // 4, start + longest)
        clause = max(text.rfind(mark, low, high) for mark in ("; ", ", ", "\uff0c", "\n"))
        cut = (clause if clause >= 0 else text.rfind(" ", low, high)) + 1 or aim
        yield start, start + len(text[start:cut].rstrip())
        following = _VISIBLE.search(text, cut, end)
        start = following.start() if following else end
    if start < end:
        yield start, end
