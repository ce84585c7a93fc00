"""A request, as the scheduler sees it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headstart.engine.completion import Completion
from headstart.sampling.params import Logits


@dataclass(frozen=True, slots=True, eq=False)
class SharedPrefix:
    """The tokens that several requests begin with, which only one of them has to read."""

    length: int


@dataclass(slots=True, eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output
    # Gets a position and the logits after it, and gives the answer's next piece, if any.
    consume: Callable[["Request", int, Logits], Completion | None]
    next_output: int  # the first token whose logits are still wanted
    unwanted: Container[int] = ()  # later positions in the prompt whose logits are not
    # Guesses what follows the tokens, for a step in which so many requests decode.
    guess: Callable[[list[int], int], list[int]] | None = None
    prefix: SharedPrefix | None = None

    draft: list[int] = field(default_factory=list)  # guesses that this step verifies
    computed: int = 0  # tokens[:computed] have their K/V in `pages`
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    leader: "Request | None" = None  # still reading their shared prefix, while this one waits
    cached_tokens: int = 0  # found in the prefix cache when first admitted
    arrival: int = 0  # on the scheduler's clock
    started: float | None = None  # when its first step began, by time.perf_counter
    preempted_at: int | None = None  # how many requests had ended by then

    @property
    def pending(self) -> int:
        return 0 if self.leader else len(self.tokens) - self.computed


class Chunk(NamedTuple):
    """The tokens of one request that a step computes. Decoding: one, and any draft."""

    request: Request
    start: int
    end: int

    def outputs(self) -> list[int]:
        """The positions whose logits are wanted."""
        request, start, end = self
        return [p for p in range(max(start, request.next_output), end) if p not in request.unwanted]


def share_prefix(requests: Sequence[Request], length: int) -> None:
    """Note that these requests' first `length` tokens are the same."""
    # Logits are not shared, so a token whose logits are wanted has to run in each.
    prefix = SharedPrefix(min(length, *(request.next_output for request in requests)))
    for request in requests:
        request.prefix = prefix if len(requests) > 1 else None
