"""Tells what a user wrote at the edges of a long text from the text itself.

People put their question and its instructions before or after what they paste. From each end, we
go inward for as long as the sentences ask, instruct, or frame the text.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from headstart.skimming.sentences import lines, sentences
from headstart.skimming.tasks import orders_task, whole_text_task

_REACH = 3000  # characters from each end that are looked at
_ASIDE = 300  # those that may lie between an end and the nearest question or instruction
_GREETING = 40  # those that may lie before an order, in a paragraph of their own
_LONGEST = 600  # in a question or an instruction
_REMARK = 160  # in a paragraph at an edge that is kept although its wording is not recognized

_LABEL = re.compile(
    r"[#*\s]{0,6}(?:my |the |user )?(?:question|query|q|frage|pregunta|\u95ee\u9898|\u8cea\u554f)"
    r" ?\d{0,2}\**(?: is)? ?[:\uff1a]\**\s*|<(?:question|query)>\s*",
    re.I,
)
_QUESTION_MARK = re.compile(r"[?\uff1f\u061f][\"'\u201d)*]{0,3}(?:</\w+>)?$|\u304b\u3002$")
_OPENING = r"(?:\W{0,4}|\d\d?[.)] )(?:(?:and|also|now|then|so|please|task:|instructions?:),? )*"
_UNMARKED_QUESTION = re.compile(
    rf"(?!#){_OPENING}(?:what|which|who|whose|when|where|why|how|is|are|does|did|can)\b.*[^.!:,;]$",
    re.I | re.S,
)
_YES_OR_NO = re.compile(r"(?:true or false|yes or no|is (?:this|it) true)\b", re.I)
_REQUEST = re.compile(
    rf"{_OPENING}(?:(?:based on|according to|using|from|given) [^,]{{1,60}}, )?"
    r"(?:tell me|find|name|state|give|show|identify|explain|describe|look up|quote|compare"
    r"|determine|provide|extract|i(?: need| want| would like|'d like) to know|i wonder)\b",
    re.I,
)
_INSTRUCTION = re.compile(
    rf"{_OPENING}(?:answer|reply|respond|read|use|using|be|keep|do not|don't|never|always|only|just"
    r"|think|cite|say|write|output|return|format|choose|pick|select|consider|you are|you will"
    r"|your (?:task|job)|here is|here's|here are|below is|based on|given the|if you|please)\b"
    r"|.*\b(?:(?:your|the) (?:answer|reply|response)|(?:the|this|my) questions?"
    r"|following (?:text|context|document|passage|article)"
    r"|(?:text|context|document|information)(?: is)? (?:above|below))\b",
    re.I | re.S,
)
_ABOUT_THE_ANSWER = re.compile(r"\b(?:answers?|your|json|only the)\b", re.I)
# A label such as "Context:", a tag, a fence or a rule, or an option of a multiple-choice question.
_FRAME = re.compile(
    r"[\w #*]{1,30}[:\uff1a]\**$|</?\w[^<>]{0,60}>$|[-=`\"'*#~]{3,}\w*$|\(?[A-Ha-h][.)] "
)
_NUMBER = re.compile(r"^\d\d?[.)] ")
_ANSWER = re.compile(r"(?:A|Answer): *\S")
_LISTED = re.compile(r"[-*\u2022] |\(?\d\d?[.)] |[{}\[\]\"]")


class Act(Enum):
    """What a sentence does."""

    QUESTION = auto()
    REQUEST = auto()  # a question in the form of an order: "Find the date of the sale."
    INSTRUCTION = auto()
    FRAME = auto()
    ANSWER = auto()  # to an earlier question, written into the prompt
    STATEMENT = auto()


@dataclass(frozen=True)
class Sentence:
    text: str  # without a label such as "Question:"
    act: Act
    start: int
    end: int
    line: int
    paragraph: int


@dataclass(frozen=True)
class Edges:
    """A user's text. Only what lies from `start` to `end` may be skipped."""

    head: list[Sentence]
    tail: list[Sentence]
    start: int
    end: int


def find_edges(text: str) -> Edges:
    tail = _edge(read_sentences(text, max(0, len(text) - _REACH), len(text))[::-1])[::-1]
    end = len(text[: tail[0].start if tail else len(text)].rstrip())
    head = _edge(read_sentences(text, 0, min(end, _REACH)))
    start = end - len(text[head[-1].end if head else 0 : end].lstrip())
    return Edges(head, tail, start, end)


def read_sentences(text: str, start: int, end: int) -> list[Sentence]:
    found: list[Sentence] = []
    paragraph, labelled = 0, False
    for line, (first, last) in enumerate(_unwrapped_lines(text, start, end)):
        paragraph += bool(found) and text.count("\n", found[-1].end, first) > 1
        for begin, stop in sentences(text, first, last):
            label = _LABEL.search(text, begin, stop)
            if label and label.start() > begin and text[label.start() - 1].isalnum():
                label = None
            said = text[label.end() if label else begin : stop]
            act = _act(said, labelled or bool(label)) if said else Act.FRAME
            if text[first] == "|" or (act is not Act.QUESTION and _is_code(text, begin, stop)):
                act = Act.STATEMENT
            labelled = not said
            said = _NUMBER.sub("", said) if act is Act.QUESTION else said
            said = " ".join(re.sub(r"</\w+>$", "", said).split()) or text[begin:stop]
            found.append(Sentence(said, act, begin, stop, line, paragraph))
    return found


def _unwrapped_lines(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The lines, with those joined that break in the middle of a sentence."""
    held = None
    for first, last in lines(text, start, end):
        if (
            held
            and text.count("\n", held[1], first) == 1
            and text[held[1] - 1].isalpha()
            and re.match(r"[a-z]+[ ,.?]", text[first:last])
            and not _UNMARKED_QUESTION.match(text[first:last])
        ):
            held = held[0], last
            continue
        if held:
            yield held
        held = first, last
    if held:
        yield held


def _is_code(text: str, start: int, end: int) -> bool:
    """A line such as "return x" or "else:" only looks like an instruction or a label."""
    indented = text[max(0, start - 2) : start] in ("  ", "\n\t", "\t\t")
    return text[start].islower() and (indented or any(mark in text[start:end] for mark in "=;("))


def _act(said: str, labelled: bool) -> Act:
    if _FRAME.match(said) and not _REQUEST.match(said) and not whole_text_task(said):
        return Act.FRAME
    if _ANSWER.match(said):
        return Act.ANSWER
    if len(said) > _LONGEST:
        return Act.STATEMENT
    if labelled or _QUESTION_MARK.search(said) or _UNMARKED_QUESTION.match(said):
        return Act.QUESTION
    if _YES_OR_NO.match(said):
        return Act.QUESTION
    if _REQUEST.match(said):
        return Act.INSTRUCTION if _ABOUT_THE_ANSWER.search(said) else Act.REQUEST
    if _INSTRUCTION.match(said) or orders_task(said):
        return Act.INSTRUCTION
    return Act.STATEMENT


def _edge(inward: list[Sentence]) -> list[Sentence]:
    """Those of the sentences, counted from one end of a text, that are not part of the text."""
    # The characters of plain statements. With few, a line or a paragraph is the user's own.
    in_line, in_paragraph = Counter[int](), Counter[int]()
    for each in inward:
        if each.act is Act.STATEMENT and not _LISTED.match(each.text):
            in_line[each.line] += each.end - each.start
            in_paragraph[each.paragraph] += each.end - each.start
    taken, aside, asked = 0, 0, False
    anchor = None  # the innermost sentence so far that asks or instructs
    for position, each in enumerate(inward):
        beside = anchor is not None and (
            (each.line == anchor.line and in_line[each.line] <= _ASIDE)
            or (
                each.paragraph == anchor.paragraph
                and in_paragraph[each.paragraph] <= _REMARK
                and _length(inward, each.paragraph) <= _LONGEST
            )
        )
        # A manual gives orders too, so past a statement of the text only a question counts.
        near = not anchor and (aside <= _GREETING or each.paragraph == inward[0].paragraph)
        orders = each.act in (Act.REQUEST, Act.INSTRUCTION) and (near or not aside)
        if each.act is Act.QUESTION or orders:
            taken, aside, anchor = position + 1, 0, each
            asked |= each.act is Act.QUESTION
        elif beside or (each.act is Act.FRAME and position == taken):
            taken = position + 1
        elif each.act not in (Act.FRAME, Act.ANSWER) and (asked or not _LISTED.match(each.text)):
            aside += each.end - each.start
            if asked or aside > _ASIDE:
                break
    return inward[: taken + _remark(inward, taken)]


def _remark(inward: list[Sentence], position: int) -> int:
    """The sentences of a short paragraph that starts here. It may instruct in other words."""
    if position == len(inward):
        return 0
    paragraph = inward[position].paragraph
    own = [each for each in inward if each.paragraph == paragraph]
    is_remark = (
        own[0] is inward[position]
        and own[-1] is not inward[-1]
        and _length(inward, paragraph) <= _REMARK
        and all(each.text.endswith((".", "!", ":", "\u3002")) for each in own)
    )
    return len(own) if is_remark else 0


def _length(found: list[Sentence], paragraph: int) -> int:
    return sum(each.end - each.start for each in found if each.paragraph == paragraph)
