"""Chooses a request's tokens."""

import math
import random

import numpy as np
from numpy.typing import NDArray

from headstart import _native
from headstart.errors import EngineError
from headstart.sampling.params import SamplingParams

# Temperatures beyond these would change nothing, and could leave the range of float32.
_GREEDY_BELOW, _UNIFORM_ABOVE = 1e-5, 1e30


class Sampler:
    """Takes one number of its own random stream for each token, so a seed fixes the whole text."""

    def __init__(self, params: SamplingParams, isa: str) -> None:
        # As a string, since Random takes an integer's absolute value.
        self._random = random.Random(None if params.seed is None else str(params.seed))
        self._native = None
        if params.temperature >= _GREEDY_BELOW:
            sharpness = 1 / min(params.temperature, _UNIFORM_ABOVE)
            top_k = params.top_k if 0 < params.top_k < 2**31 else 0
            self._native = _native.Sampler(isa, sharpness, top_k, params.top_p)

    def sample(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise EngineError("The model's logits are not finite. Check the checkpoint's weights.")
        return self._native.draw(logits, best, self._random.random()) if self._native else best
