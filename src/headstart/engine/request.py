"""A request, as the scheduler sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headstart.engine.completion import Completion
from headstart.sampling.drafts import Drafter


@dataclass(slots=True, eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output
    # Gets the logits that follow tokens[next_output], and gives the answer's next piece, if any.
    consume: Callable[["Request", NDArray[np.float32]], Completion | None]
    next_output: int  # the first token whose logits are still wanted
    drafter: Drafter | None = None

    draft: list[int] = field(default_factory=list)  # guesses that this step verifies
    computed: int = 0  # tokens[:computed] have their K/V in `pages`
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    cached_tokens: int = 0  # found in the prefix cache when first admitted
    arrival: int = 0  # on the scheduler's clock
    preempted_at: int | None = None  # how many requests had ended by then

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Chunk(NamedTuple):
    """The tokens of one request that a step computes. Decoding: one, and any draft."""

    request: Request
    start: int
    end: int

    @property
    def outputs(self) -> int:
        """How many of its tokens, counted from its end, need logits."""
        return max(0, self.end - max(self.start, self.request.next_output))
