"""A request, as the scheduler sees it."""

import itertools
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headstart.cache.hashes import PageHashes, Tenant
from headstart.engine.outputs import Completion
from headstart.engine.stopwatch import Stopwatch
from headstart.sampling.params import Logits

# A prompt counts as one token shorter for every four that later prompts read ahead of it.
TOKENS_OVERTAKEN_PER_TOKEN_AGED = 4

_serials = itertools.count()


@dataclass(slots=True, eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output
    # Gets a position and the logits after it, and gives the answer's next piece, if any.
    consume: Callable[["Request", int, Logits], Completion | None]
    next_output: int  # the first token whose logits are still wanted
    unwanted: Container[int] = ()  # later positions in the prompt whose logits are not
    # Guesses what follows the tokens, for a step in which so many requests decode.
    guess: Callable[[list[int], int], list[int]] | None = None
    reports_progress: bool = False
    streams: bool = True  # or else nobody sees a piece before the last, and it can start over
    tenant: Tenant = field(default_factory=Tenant)
    # Requests of one family share their pages even without the prefix cache.
    family: int = field(default_factory=_serials.__next__)
    read_ahead: bool = False  # runs only while nothing else does
    pin_seconds: float | None = None
    max_logprobs: int = 0  # that its answer can hold, alternatives included
    # For a replica: what makes this request anew from its Intake, and can be pickled. If there is a
    # `keep`, the recipe takes one too, and whatever that is given is brought back to this one.
    recipe: Callable[..., "Request"] | None = None
    keep: Callable[[int, Any], None] | None = None
    replica: int = 0  # the one that runs it, for the metrics

    prompt_length: int = field(init=False)  # later tokens are decoded, even if they are given

    trail: PageHashes = field(init=False)
    shareable: int = sys.maxsize  # the K/V of later tokens are not those that a prompt would get
    evicts: bool = False
    evicted: int = 0  # so many of the computed tokens are no longer stored
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens[:computed] have their K/V in `pages`
    furthest: int = 0  # the most that `computed` has been, before any preemption
    cached_tokens: int = 0  # of the prompt: those that it did not have to compute
    is_answering: bool = False  # it has given its first piece
    draft: list[int] = field(default_factory=list)  # guesses that this step verifies

    arrival: int = 0  # how many requests came before
    known: int = 0  # how many tokens the cache had for it, when last asked
    overtaken: int = 0  # by so many tokens of later prompts
    preempted_at: int | None = None  # how many requests had ended by then
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """How many tokens the next step could compute. An eviction has to end a chunk."""
        if self.evicts:
            return max(1, self.prompt_length - self.computed)
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache, which holds no logits."""
        return min(self.next_output, self.shareable)

    def advance_to(self, end: int) -> None:
        # Progress uses its age up, whoever read the tokens. Kept, the age would rank the end of a
        # long prompt above any short one, and have requests that share a prompt take turns at it.
        spent = (end - self.computed) * TOKENS_OVERTAKEN_PER_TOKEN_AGED
        self.overtaken = max(0, self.overtaken - spent)
        self.computed, self.furthest = end, max(end, self.furthest)


class Chunk(NamedTuple):
    """The tokens of one request that a step computes. Decoding: one, and any draft."""

    request: Request
    start: int
    end: int

    def outputs(self) -> list[int]:
        """The positions whose logits are wanted."""
        request, start, end = self
        return [p for p in range(max(start, request.next_output), end) if p not in request.unwanted]


def as_family(requests: Sequence[Request]) -> None:
    for request in requests:
        request.family = requests[0].family
