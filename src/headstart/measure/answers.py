"""`headstart eval --questions`: right answers against the first token's time, at each budget."""

import logging
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, median
from typing import Any

from headstart.errors import Fault, RequestError
from headstart.llm import LLM
from headstart.measure.questions import INSTRUCTION, Question

logger = logging.getLogger(__name__)

Report = dict[str, Any]  # docs/skimming.md describes its keys

_WARM_UP = Question("When does the ferry leave?", (), "The ferry leaves at noon. " * 12)


@dataclass(frozen=True)
class Reply:
    question: str
    text: str = ""
    right: bool = False
    seconds: float | None = None  # to the first token. None if the prompt was refused as too long
    prompt_tokens: int | None = None
    read_whole: str | None = None  # why, if skimming was on


@dataclass(frozen=True)
class Examiner:
    llm: LLM
    instruction: str = INSTRUCTION
    max_tokens: int = 32

    def warm_up(self) -> None:
        """Loads the scorer, so that no timed request waits for that."""
        replace(self, max_tokens=1).ask(_WARM_UP, 32)

    def ask(self, question: Question, budget: int, cache_salt: str | None = None) -> Reply:
        """A budget of 0 reads everything. Without a salt, nothing comes from the prefix cache."""
        messages = [{"role": "user", "content": question.prompt(self.instruction)}]
        start = time.perf_counter()
        try:
            deltas = self.llm.chat(
                messages,
                stream=True,
                skim=budget,
                temperature=0,
                max_tokens=self.max_tokens,
                cache_salt=cache_salt or uuid.uuid4().hex,
            )
            first = next(deltas)
        except RequestError as error:
            if error.fault is not Fault.TOO_LONG:
                raise
            return Reply(question.text)
        seconds = time.perf_counter() - start
        text = first.text + "".join(delta.text for delta in deltas)
        reason = first.skim.read_whole if first.skim else None
        right = question.is_answered_by(text)
        return Reply(question.text, text, right, seconds, first.prompt_tokens, reason)

    def ask_all(self, questions: Sequence[Question], budget: int) -> list[Reply]:
        """Every time is that of a cold request.

        A whole document is slow to read, so later questions about it reuse its prefix, and are
        given the time of the first.
        """
        if budget:
            return [self.ask(question, budget) for question in questions]
        replies: dict[int, Reply] = {}
        by_document: dict[str, list[int]] = {}
        for index, question in enumerate(questions):
            by_document.setdefault(question.document, []).append(index)
        for indices in by_document.values():
            salt, cold = uuid.uuid4().hex, None
            for index in indices:
                reply = self.ask(questions[index], 0, salt)
                cold = cold or reply.seconds
                replies[index] = replace(reply, seconds=reply.seconds and cold)
        return [replies[index] for index in range(len(questions))]


def evaluate(examiner: Examiner, questions: Sequence[Question], budgets: Sequence[int]) -> Report:
    examiner.warm_up()
    rows = []
    for budget in budgets:
        reading = f"{budget} tokens" if budget else "everything"
        logger.info("Asking %d questions, reading %s", len(questions), reading)
        rows.append(_row(budget, examiner.ask_all(questions, budget)))
    return {"questions": len(questions), "budgets": rows}


def _row(budget: int, replies: Sequence[Reply]) -> Report:
    seconds = [reply.seconds for reply in replies if reply.seconds is not None]
    return {
        "budget": budget,
        "right": sum(reply.right for reply in replies),
        "read_whole": sum(reply.read_whole is not None for reply in replies),
        "refused": len(replies) - len(seconds),
        "median_seconds": median(seconds) if seconds else None,
        "mean_seconds": fmean(seconds) if seconds else None,
        "replies": [asdict(reply) for reply in replies],
    }
