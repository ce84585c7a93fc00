"""Draws a request's tokens, without sorting the vocabulary."""

import math
import random

import numpy as np
from numpy.typing import NDArray

from headstart.errors import EngineError
from headstart.sampling.params import SamplingParams

Floats = NDArray[np.float32]

# Temperatures beyond these would change nothing, and could leave the range of float32.
_GREEDY_BELOW, _UNIFORM_ABOVE = 1e-5, 1e30
_RUN = 256


class Sampler:
    """Takes one number of its own random stream for each token, so a seed fixes the whole text."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        # As a string, since Random takes an integer's absolute value.
        self._random = random.Random(None if params.seed is None else str(params.seed))

    def sample(self, logits: Floats) -> int:
        params = self._params
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise EngineError("The model's logits are not finite. Check the checkpoint's weights.")
        if params.temperature < _GREEDY_BELOW:
            return best

        kept = None  # every token
        if 0 < params.top_k < len(logits):
            kept = np.flatnonzero(logits >= np.partition(logits, -params.top_k)[-params.top_k])
        scores = (logits if kept is None else logits[kept]) - logits[best]
        weights = np.exp(scores * np.float32(1 / min(params.temperature, _UNIFORM_ABOVE)))
        if params.top_p < 1:
            nucleus = _nucleus(weights, params.top_p)
            kept, weights = nucleus if kept is None else kept[nucleus], weights[nucleus]
        index = _draw(weights, self._random.random())
        return index if kept is None else int(kept[index])


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.intp]:
    """The fewest of the heaviest weights that hold `top_p` of the total."""
    total = float(weights.sum())
    # All the weights below this together hold less than what top_p leaves out.
    floor = min((1 - top_p) * total / len(weights), 1.0)
    candidates = np.flatnonzero(weights >= floor)
    ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
    return ranked[: np.searchsorted(weights[ranked].cumsum(dtype=np.float64), top_p * total) + 1]


def _draw(weights: Floats, uniform: float) -> int:
    """Invert the cumulative weights: first by runs, since a plain sum vectorizes, then in one."""
    run, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), uniform)
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], uniform)[0]


def _locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """The weight that lies `uniform` of the way through them all, and how far through it."""
    ends = weights.cumsum(dtype=np.float64)
    target = min(uniform * ends[-1], math.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, target, side="right"))
    return index, (target - (ends[index - 1] if index else 0)) / float(weights[index])
