"""Works out what to search the text for, from what the user wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from headstart.skimming.edges import Act, Edges, Sentence, read_sentences
from headstart.skimming.report import ReadWhole
from headstart.skimming.tasks import whole_text_task
from headstart.skimming.turns import Turn
from headstart.skimming.words import keywords

_MOST_QUESTIONS = 8
_MOST_CHARACTERS = 400  # of a question
_MOST_BORROWED = 12  # words that a follow-up takes from what came before it
_MOST_TURNS = 64  # the latest, in which a question and what it follows are looked for
_REACH = 4000  # characters of a system message or an answer that are looked at

_FOLLOWS_UP = re.compile(
    r"^(?:and|what about|how about)\b|\b(?:he|she|it|they|him|his|her|its|their|them)\b"
    r"|\b(?:that|this|those|these|there|then|one)\W*$",
    re.I,
)


@dataclass(frozen=True)
class Question:
    text: str
    context: str = ""  # words from earlier sentences, for a follow-up or a pronoun

    def __str__(self) -> str:
        return f"{self.text} {self.context}".rstrip()


def find_questions(turns: Sequence[Turn], edges: Sequence[Edges | None]) -> list[Question]:
    """The questions of the user's latest turn. `edges` has those of each long text of the user."""
    for turn in turns[:_MOST_TURNS]:
        if turn.role == "system":
            _refuse_tasks(read_sentences(turn.text, 0, min(len(turn.text), _REACH)), ordered=True)
    talk = [
        pair for pair in zip(turns, edges, strict=True) if pair[0].role in ("user", "assistant")
    ]
    while talk and talk[-1][0].role == "assistant":  # it called a tool, or has begun its reply
        talk.pop()
    talk = talk[-_MOST_TURNS:]
    latest = max((i + 1 for i, (turn, _) in enumerate(talk) if turn.role != "user"), default=0)
    _refuse_tasks([each for pair in talk[latest:] for each in _all_sentences(*pair)])
    earlier = [each for pair in talk[:latest] for each in _asking_sentences(*pair)]
    current = [each for pair in talk[latest:] for each in _asking_sentences(*pair)]

    # In "Q: ... A: ... Q: ...", only the last question is still open.
    answers = [i + 1 for i, each in enumerate(current[:-1]) if each.act is Act.ANSWER]
    said, first = earlier + current, len(earlier) + max(answers, default=0)
    if not any(_asks(each) for each in said[first:]):
        first = len(earlier)
    asked = [i for i in range(first, len(said)) if _asks(said[i])]
    questions = [_in_context(said[i].text, said[:i]) for i in asked]
    if not questions:  # a short message may be a few words, as for a search engine
        short = " ".join(turn.text.strip() for turn, edge in talk[latest:] if edge is None)
        questions = [_in_context(short, earlier)]
    questions = [each for each in dict.fromkeys(questions) if keywords(str(each))]
    if not questions:
        raise ReadWhole("No question was found before or after the text.")
    if len(questions) > _MOST_QUESTIONS:
        raise ReadWhole(f"More than {_MOST_QUESTIONS} questions were asked at once.")
    return questions


def _asks(sentence: Sentence) -> bool:
    return sentence.act in (Act.QUESTION, Act.REQUEST)


def _refuse_tasks(said: Sequence[Sentence], *, ordered: bool = False) -> None:
    for each in said:
        if task := whole_text_task(each.text[:_MOST_CHARACTERS], ordered=ordered):
            raise ReadWhole(f"The request asks for {task}, which needs the whole text.")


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


def _in_context(question: str, before: Sequence[Sentence]) -> Question:
    """Adds the subject of what came before to a question such as "And when did it close?"."""
    question = question[-_MOST_CHARACTERS:]
    borrowed: list[str] = []
    if _leans_back(question):
        for each in reversed(before):
            if each.act not in (Act.FRAME, Act.INSTRUCTION):
                borrowed += keywords(each.text)[: _MOST_BORROWED // 2]
                if _asks(each) and not _leans_back(each.text):
                    break
    own = set(keywords(question))
    new = [word for word in dict.fromkeys(borrowed) if word not in own]
    return Question(question, " ".join(new[:_MOST_BORROWED]))


def _leans_back(question: str) -> bool:
    return len(keywords(question)) < 2 or _FOLLOWS_UP.search(question) is not None
