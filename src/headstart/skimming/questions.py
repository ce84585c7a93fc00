"""Works out what to search the text for, from what the user wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from headstart.skimming.edges import Act, Edges, Sentence, read_sentences
from headstart.skimming.report import ReadWhole
from headstart.skimming.tasks import standing_task, whole_text_task
from headstart.skimming.turns import Turn
from headstart.skimming.words import keywords

_MOST_QUESTIONS = 8
_MOST_CHARACTERS = 400  # of a question
_MOST_BORROWED = 12  # words that a follow-up takes from what came before it
_MOST_TURNS = 64  # the latest, in which a question and what it follows are looked for
_REACH = 4000  # characters of a short message or an answer that are looked at

_SPEAKERS = "user", "assistant"
_ELLIPTIC = re.compile(r"(?:and|what about|how about)\b", re.I)
_PRONOUN = re.compile(
    r"\b(?:he|she|it|they|him|his|her|its|their|them)\b"
    r"|\b(?:that|this|those|these|there|then|one)\W*$",
    re.I,
)

_Spoken = tuple[Turn, Edges | None]


@dataclass(frozen=True)
class Question:
    text: str
    act: Act  # a statement is a short message, which may be a few words as for a search engine
    context: str = ""  # words from earlier sentences, for a follow-up or a pronoun

    def __str__(self) -> str:
        return f"{self.text} {self.context}".rstrip()


def find_questions(turns: Sequence[Turn], edges: Sequence[Edges | None]) -> list[Question]:
    """The questions of the user's latest turn. `edges` has those of each long text of the user."""
    before, latest = _conversation(turns, edges)
    tasks = [standing_task(turn.text) for turn in turns if turn.role == "system"]
    for pair in latest:
        tasks += [whole_text_task(each.text[:_MOST_CHARACTERS]) for each in _all_sentences(*pair)]
    if task := next(filter(None, tasks), None):
        raise ReadWhole(f"The request asks for {task}, which needs the whole text.")

    earlier = [each for pair in before for each in _asking_sentences(*pair)]
    said = earlier + [each for pair in latest for each in _asking_sentences(*pair)]
    asked = _open_questions(said, len(earlier))
    if len(asked) > _MOST_QUESTIONS:
        raise ReadWhole(f"More than {_MOST_QUESTIONS} questions were asked at once.")
    questions = [_in_context(said[i].text, said[i].act, said[:i]) for i in asked]
    if not questions:
        short = " ".join(turn.text.strip() for turn, edge in latest if edge is None)
        questions = [_in_context(short, Act.STATEMENT, earlier)] if short else []
    # "Why?" needs a search of its own only if it stands alone.
    questions = [each for each in questions if keywords(each.text)] or questions[-1:]
    if not any(keywords(str(each)) for each in questions):
        raise ReadWhole("No question was found before or after the text.")
    return list(dict.fromkeys(questions))


def _conversation(
    turns: Sequence[Turn], edges: Sequence[Edges | None]
) -> tuple[list[_Spoken], list[_Spoken]]:
    """What the user and the assistant said before the user's latest turn, and that turn's texts."""
    talk = [each for each in zip(turns, edges, strict=True) if each[0].role in _SPEAKERS]
    while talk and talk[-1][0].role == "assistant":  # it called a tool, or has begun its reply
        talk.pop()
    latest = max((i + 1 for i, (turn, _) in enumerate(talk) if turn.role != "user"), default=0)
    own = talk[latest:]
    if len(own) > _MOST_TURNS:
        own = own[: _MOST_TURNS // 2] + own[-_MOST_TURNS // 2 :]
    return talk[:latest][-_MOST_TURNS:], own


def _open_questions(said: Sequence[Sentence], first: int) -> list[int]:
    """Those from `first` on. In "Q: ... A: ... Q: ...", only the last one is still open."""
    asked = [i for i in range(first, len(said)) if _asks(said[i])]
    answered = max(
        (i for i in range(max(asked, default=0)) if said[i].act is Act.ANSWER), default=0
    )
    return [i for i in asked if i >= answered]


def _asks(sentence: Sentence) -> bool:
    return sentence.act in (Act.QUESTION, Act.REQUEST)


def _all_sentences(turn: Turn, edges: Edges | None) -> list[Sentence]:
    if edges:
        return edges.head + edges.tail
    return read_sentences(turn.text, 0, min(len(turn.text), _REACH))


def _asking_sentences(turn: Turn, edges: Edges | None) -> list[Sentence]:
    """A text may itself begin with a question, so one at the very end takes precedence."""
    if turn.role == "assistant":
        return _all_sentences(turn, None)[:1]
    if edges:
        acts = [each.act for each in edges.tail if each.act not in (Act.FRAME, Act.INSTRUCTION)]
        if acts and acts[-1] is Act.QUESTION:
            return edges.tail
    return _all_sentences(turn, edges)


def _in_context(question: str, act: Act, before: Sequence[Sentence]) -> Question:
    """Adds the subject of what came before to a question such as "And when did it close?"."""
    question = question[-_MOST_CHARACTERS:]
    borrowed: list[str] = []
    if _leans_back(question):
        for each in reversed(before[-_MOST_TURNS:]):
            if each.act not in (Act.FRAME, Act.INSTRUCTION):
                borrowed[:0] = keywords(each.text[:_MOST_CHARACTERS])
                if _asks(each) and not _leans_back(each.text):
                    break
    own = set(keywords(question))
    new = [word for word in dict.fromkeys(borrowed) if word not in own]
    half = _MOST_BORROWED // 2  # the subject is named first, and the latest answer comes last
    return Question(question, act, " ".join(new[:half] + new[half:][-half:]))


def _leans_back(question: str) -> bool:
    own = keywords(question)
    names_its_subject = len(own) > 2 and any(not word[0].islower() for word in own[1:])
    return len(own) < 2 or bool(
        _ELLIPTIC.match(question) or (_PRONOUN.search(question) and not names_its_subject)
    )
