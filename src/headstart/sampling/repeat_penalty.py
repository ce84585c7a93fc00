"""llama.cpp's repeat penalty. It is `repetition_penalty`, but counts only the latest tokens."""

from dataclasses import dataclass

import numpy as np

from headstart.sampling.params import Logits


@dataclass(frozen=True)
class RepeatPenalty:
    penalty: float
    last_n: int  # -1 counts every token, and 0 none

    def __call__(self, tokens: list[int], logits: Logits) -> Logits:
        recent = tokens if self.last_n < 0 else tokens[max(0, len(tokens) - self.last_n) :]
        ids = np.array(recent, np.intp)
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / self.penalty, seen * self.penalty)
        return logits
