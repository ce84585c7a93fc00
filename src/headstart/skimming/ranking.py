"""Orders the units of a text by how much a question needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headstart.skimming.bm25 import Index, Matches, query_terms
from headstart.skimming.questions import Question
from headstart.skimming.report import ReadWhole
from headstart.skimming.tasks import aggregates
from headstart.skimming.units import Kind, Units

CrossEncoder = Callable[[str, Sequence[str]], Sequence[float]]
"""Gives the raw logit of each passage for a query. It may block, or raise to cancel."""

Scores = NDArray[np.float64]

_LEAST_LOGIT = -4.0  # below this, the cross-encoder has found no answer
_LEAST_COVERAGE = 0.3  # nor has BM25 alone, if no unit has this share of the question's terms
_CLEAR_COVERAGE = 0.6  # with this share, BM25 has found one, whatever the cross-encoder says
_BM25_LOGITS = 4.0  # what the best BM25 score adds to a logit
_CONTEXT = 0.5  # what the words count for that a follow-up borrows
_NEIGHBOUR = 0.3  # the share of a unit's BM25 score that the units beside it get
_LONGEST_PASSAGE = 700  # characters, so that a pair fits in a cross-encoder's 512 tokens


@dataclass(frozen=True)
class Ranker:
    units: Units
    index: Index
    cross_encoder: CrossEncoder | None

    def rank(self, questions: Sequence[Question], characters: int) -> list[int]:
        """All the units, best first. The cross-encoder reads about `characters` in all."""
        orders = [self._rank(each, characters // len(questions)) for each in questions]
        in_turn = np.stack(orders, axis=1).ravel()  # each question's best, then their second best
        _, first = np.unique(in_turn, return_index=True)
        return [int(index) for index in in_turn[np.sort(first)]]

    def _rank(self, question: Question, characters: int) -> NDArray[np.intp]:
        matches = self.index.search(query_terms(question.text))
        lexical, coverage = matches.scores, matches.coverage.max()
        if question.context:
            lexical = lexical + _CONTEXT * self.index.search(query_terms(question.context)).scores
        self._refuse_aggregates(question, matches)
        lexical = _with_neighbours(lexical / max(lexical.max(), 1e-9))
        order = _best_first(lexical)
        if self.cross_encoder is None:
            found = coverage >= _LEAST_COVERAGE
        else:
            passages = self._passages(order, characters, len(str(question)))
            logits = np.array(self.cross_encoder(str(question), passages), np.float64)
            scored = order[: len(passages)]
            order[: len(passages)] = scored[_best_first(logits + _BM25_LOGITS * lexical[scored])]
            found = logits.max() >= _LEAST_LOGIT or coverage >= _CLEAR_COVERAGE
        if not found:
            raise ReadWhole("No part of the text stands out as the answer to the question.")
        return order

    def _passages(self, order: NDArray[np.intp], characters: int, overhead: int) -> list[str]:
        passages: list[str] = []
        for index in order:
            passages.append(self.units.passage(int(index))[-_LONGEST_PASSAGE:])
            characters -= overhead + len(passages[-1])
            if characters <= 0:
                break
        return passages

    def _refuse_aggregates(self, question: Question, matches: Matches) -> None:
        """A count or a maximum over records needs them all, unless the question names just one."""
        if not aggregates(question.text):
            return
        best = np.flatnonzero(matches.coverage >= matches.coverage.max() - 1e-9)
        records = sum(self.units[int(index)].kind is Kind.RECORD for index in best)
        if records > max(2, len(best) / 2):
            raise ReadWhole("The question counts or compares records, which needs all of them.")


def _best_first(scores: Scores) -> NDArray[np.intp]:
    return np.argsort(-scores, kind="stable")


def _with_neighbours(scores: Scores) -> Scores:
    padded = np.pad(scores, 1)
    return scores + _NEIGHBOUR * np.maximum(np.maximum(padded[:-2], padded[2:]) - scores, 0)
