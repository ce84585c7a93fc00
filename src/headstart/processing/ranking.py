"""Puts documents in the order of their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headstart.model.rankers import Floats


@dataclass(frozen=True, slots=True)
class RankedDocument:
    """One result of `rerank`. `index` is the document's place in the list that was given."""

    index: int
    score: float
    document: str


def ranked(scores: Floats, documents: Sequence[str], top_n: int | None) -> list[RankedDocument]:
    """Best first. Documents with equal scores keep their order."""
    order = np.argsort(-scores, kind="stable")[:top_n].tolist()
    return [RankedDocument(index, float(scores[index]), documents[index]) for index in order]
