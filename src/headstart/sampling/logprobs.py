"""Log-probabilities under the model's raw distribution: before temperature, top-k and top-p."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token_id: int
    token_bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this place, best first

    @property
    def token(self) -> str:
        """The token's text, or `bytes:` and escapes if it holds only part of a character."""
        try:
            return self.token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes)


def score(
    logits: NDArray[np.float32], token: int, alternatives: int, spell: Callable[[int], bytes]
) -> TokenLogprob:
    peak = float(logits.max())
    log_total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def entry(token_id: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        return TokenLogprob(token_id, spell(token_id), float(logits[token_id]) - log_total, top)

    count = min(alternatives, len(logits))
    best: list[int] = np.argpartition(logits, -count)[-count:].tolist() if count else []
    best.sort(key=lambda token_id: (-logits[token_id], token_id))
    return entry(token, tuple(map(entry, best)))
