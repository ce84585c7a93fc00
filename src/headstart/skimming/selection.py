"""Fills the budget with the best units, and writes them out in order with the gaps marked."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from headstart.skimming.report import ReadWhole
from headstart.skimming.sentences import Range
from headstart.skimming.units import Kind, Units

CountTokens = Callable[[Sequence[str]], list[int]]

GAP = "[...]"
_MOST_MISSES = 8  # units in a row that do not fit, before the budget counts as full


@dataclass(frozen=True)
class Excerpt:
    """What is left of one text."""

    text: str
    ranges: list[Range]


def select(
    units: Units, order: Sequence[int], budget: int, count_tokens: CountTokens, if_empty: list[str]
) -> list[Excerpt]:
    """An excerpt of each text, of `budget` tokens in all. `if_empty` stands for one with none."""
    groups = _choose(units, order, budget - sum(count_tokens(if_empty)), count_tokens)
    while groups:  # pieces can take more tokens together than apart
        excerpts = _excerpts(units, [index for group in groups for index in group], if_empty)
        excess = sum(count_tokens([each.text for each in excerpts])) - budget
        if excess <= 0:
            return excerpts
        while groups and excess > 0:
            excess -= max(1, sum(count_tokens([units.text(index) for index in groups.pop()])))
    raise ReadWhole(f"The best part of the text does not fit in the budget of {budget} tokens.")


def _choose(
    units: Units, order: Sequence[int], room: int, count_tokens: CountTokens
) -> list[list[int]]:
    """The best units that fit, each in a group with those of its ancestors that it brought in."""
    (gap,) = count_tokens([f" {GAP}\n"])
    kept: set[int] = set()
    groups: list[list[int]] = []
    misses = 0
    for index in order:
        if index in kept or (units[index].kind is Kind.HEADING and not _is_childless(units, index)):
            continue
        group = [each for each in units.lineage(index) if each not in kept]
        sizes = count_tokens([units.text(each) for each in group])
        cost = sum(sizes) + gap * _new_gaps(group, kept)
        while cost > room and len(group) > 1 and not groups:  # the best unit matters most
            group.pop()
            cost = sum(sizes[: len(group)]) + gap * _new_gaps(group, kept)
        if cost <= room:
            kept.update(group)
            groups.append(group)
            room, misses = room - cost, 0
        elif not groups or (misses := misses + 1) == _MOST_MISSES:
            break
    return groups


def _is_childless(units: Units, index: int) -> bool:
    return index + 1 == len(units) or units[index + 1].parent != index


def _new_gaps(group: list[int], kept: Collection[int]) -> int:
    """A unit splits a gap in two, unless it touches another that is kept."""
    touching = sum((each - 1 in kept) + (each + 1 in kept) + (each + 1 in group) for each in group)
    return len(group) - touching


def _excerpts(units: Units, kept: list[int], if_empty: list[str]) -> list[Excerpt]:
    ranges: list[list[Range]] = [[] for _ in units.bodies]
    previous = None
    for index in sorted(kept):
        unit = units[index]
        of_body = ranges[unit.body]
        start = of_body.pop()[0] if of_body and previous == index - 1 else unit.start
        of_body.append((start, unit.end))
        previous = index
    return [
        Excerpt(_joined(text, each) if each else empty, each)
        for text, each, empty in zip(units.bodies, ranges, if_empty, strict=True)
    ]


def _joined(text: str, ranges: list[Range]) -> str:
    """A mark stands on a line of its own between lines, and inside the line between sentences."""
    pieces = []
    for start, end in ranges:
        if start > 0:
            before = text[max(0, start - 64) : start]
            margin = before[len(before.rstrip()) :]
            indent = margin[margin.rfind("\n") :] if "\n" in margin else " "
            pieces += [GAP, indent]
        pieces.append(text[start:end])
        if end < len(text):
            pieces.append("\n" if text[end] in "\r\n" else " ")
    if ranges[-1][1] < len(text):
        pieces.append(GAP)
    return "".join(pieces)
