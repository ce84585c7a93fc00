"""Questions about documents, with their accepted answers: the file of `eval --questions`."""

import json
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from headstart.errors import SettingsError
from headstart.text.files import read_text

INSTRUCTION = "Reply with only the answer, in a few words."
_EXAMPLE = '{"question": "When?", "answers": ["1827"], "path": "handbook.txt"}'
# A number with its separators, a word of an alphabet, or a character of any other script.
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_\u0e00-\uffff]+|[^\W_]")


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]
    document: str

    def prompt(self, instruction: str = INSTRUCTION) -> str:
        return f"{self.document}\n\nQuestion: {self.text}\n{instruction}".rstrip()

    def is_answered_by(self, reply: str) -> bool:
        """Whether the reply has the words of an accepted answer, in a row."""
        return any(_words(answer) in _words(reply) for answer in self.answers)


def read_questions(path: Path) -> list[Question]:
    """Reads JSON Lines. A document's path is relative to the file."""
    read_document = cache(lambda name: read_text(path.parent / name, "a question's path"))
    questions = []
    for number, line in enumerate(re.split("\r\n?|\n", read_text(path, "--questions")), 1):
        try:
            if line.strip():
                questions.append(_question(line, read_document))
        except ValueError as error:
            raise SettingsError(f"Line {number} of {path}: {error}") from None
    if not questions:
        raise SettingsError(f"{path} has no questions. Write one on each line, as {_EXAMPLE}.")
    return questions


def _question(line: str, read_document: Callable[[str], str]) -> Question:
    try:
        fields = json.loads(line, parse_int=str, parse_float=str)  # an answer may be a number
    except json.JSONDecodeError as error:
        raise ValueError(
            f"It is not JSON ({error.msg}, column {error.colno}). Write one object on each line, "
            f"as {_EXAMPLE}."
        ) from None
    except RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"It is not a JSON object. Write one on each line, as {_EXAMPLE}.")
    text, answers = fields.get("question"), fields.get("answers")
    answers = [answers] if isinstance(answers, str) else answers
    if not _is_text(text):
        raise ValueError(f'It has no "question". Write it as {_EXAMPLE}.')
    if not (isinstance(answers, list) and answers and all(map(_is_text, answers))):
        raise ValueError('"answers" must be a list of accepted answers, each with a word or more.')
    given = [name for name in ("document", "path") if fields.get(name) not in (None, "")]
    if len(given) != 1 or not isinstance(fields[given[0]], str):
        raise ValueError('Give either the text as "document", or the name of its file as "path".')
    document = fields["document"] if given == ["document"] else read_document(fields["path"])
    return Question(fields["question"].strip(), tuple(answers), document.strip())


def _is_text(value: object) -> bool:
    return isinstance(value, str) and _WORD.search(value) is not None


def _words(text: str) -> str:
    """Without case, punctuation or a leading article, and with a space around each word."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(words[1:] if words[1:] and words[0] in ('a', 'an', 'the') else words)} "
