"""Follows one output through its grammar, token by token."""

import codecs
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from headstart import _native
from headstart.constraints.layout import Layout
from headstart.constraints.matching import CompiledGrammar, failure_of, is_over_limit
from headstart.constraints.parallel import ParallelConsumer
from headstart.constraints.vocabulary import FILLERS, Vocabulary
from headstart.errors import RequestError
from headstart.sampling.params import Logits

Result = TypeVar("Result")

# A grammar that allows endless whitespace or digits lets a model fill its whole output with them.
# After this many characters of one kind, it has to move on if the grammar allows anything else.
_MAX_RUN = 64

_MAX_GIL_SECONDS = 0.02  # for one token; the usual time is a few microseconds
_CANDIDATES = 64  # how many of the likeliest tokens stand in for a mask that is over the limits


class Constraint:
    """One output's position in its grammar. It says which tokens may come next."""

    def __init__(
        self, start: CompiledGrammar, vocabulary: Vocabulary, *, ends_with_line: bool
    ) -> None:
        grammar = start.grammar
        self._start, self._vocabulary, self._param = start, vocabulary, grammar.param
        self._padding, self._ends_with_line = grammar.padding, ends_with_line
        self._matcher, self._can_mask = start.matcher.deep_copy(), True
        self._tokens: list[int] = []
        self._parallel: ParallelConsumer | None = None
        self.offloaded = start.offloaded
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._runs = [0] * len(FILLERS)
        self._layout = Layout(vocabulary) if grammar.is_json else None
        # Cached for the current position.
        self._forced: list[int] | None = start.forced_tokens
        self._bits: bytes | None = None

    @property
    def is_slow(self) -> bool:
        """Whether a token has taken so long that all later ones are consumed without the GIL."""
        return self._parallel is not None

    def allows(self, token: int) -> bool:
        """Whether the token may come next. This agrees with `mask`, and is much quicker."""
        if forced := self.forced_tokens():
            return token == forced[0]
        is_unusual = token in self._vocabulary.unusual
        if (is_unusual or max(self._runs) >= _MAX_RUN) and (bits := self._allowed()):
            return bool(bits[token // 8] >> token % 8 & 1)
        if is_unusual:
            return token in self._vocabulary.end_tokens and self.may_end()
        return self._continues(token) or self.ends_at(token)

    def mask(self, logits: Logits) -> None:
        _native.mask_logits(logits, self._allowed() or self._allowed_among_likeliest(logits))

    def ends_at(self, token: int) -> bool:
        """Whether the token is a line break that follows a whole output, and is no part of it.

        A model that continues a text ends a value with a line break, not with an end token. If it
        could not, it would have to lengthen the value: 25 would become 2500.
        """
        return (
            self._ends_with_line
            and bool(self._vocabulary.line_breaks >> token & 1)
            and self.may_end()
            and not self._continues(token)
        )

    def accept(self, token: int) -> bool:
        """Move past a token. Returns whether the output is then complete."""
        if self.ends_at(token):
            return True
        self._call(lambda matcher: self._consume(matcher, token))
        self._check()
        self._tokens.append(token)
        if self._layout:
            self._layout.follow(token)
        self._forced, self._bits = (self._forced or [])[1:] or None, None
        text = self._decoder.decode(self._vocabulary.tokens[token])
        for index, filler in enumerate(FILLERS):
            before = len(text.rstrip(filler))
            self._runs[index] = len(text) - before + (0 if before else self._runs[index])
        return self._matcher.is_stopped()

    def unpadded(self, spelt: bytes) -> bytes:
        """What the next token adds to the output, which starts after any padding."""
        if spelt := spelt.lstrip(self._padding):
            self._padding = b""
        return spelt

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def is_whole(self, text: str) -> bool:
        """Whether `text`, from the start, is an output that the grammar accepts."""
        matcher = self._start.matcher.deep_copy()
        return matcher.consume_tokens(self._vocabulary(text.encode())) and matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        if self._forced is None:
            self._forced = self._call(LLMatcher.compute_ff_tokens)
        return self._forced

    def draft_tokens(self, max_tokens: int) -> list[int]:
        """The forced tokens, and in JSON the punctuation that is likely to join them."""
        if layout := self._layout:
            return self._call(lambda matcher: layout.draft(matcher, max_tokens))
        return self.forced_tokens()[:max_tokens]

    def _consume(self, matcher: LLMatcher, token: int) -> bool:
        if self._parallel:
            return self._parallel.consume(matcher, token)
        start = time.thread_time()
        is_consumed = matcher.consume_token(token)
        if time.thread_time() - start > _MAX_GIL_SECONDS:
            self._parallel = ParallelConsumer()
        return is_consumed

    def _continues(self, token: int) -> bool:
        if parallel := self._parallel:
            return self._call(lambda matcher: parallel.allows(matcher, token))
        return self._call(lambda matcher: matcher.validate_tokens([token])) == 1

    def _allowed(self) -> bytes | None:
        """A bit for each token. None once that takes more work than the limits allow."""
        if self._bits is None:
            bits = self._call(lambda matcher: matcher.compute_bitmask() if self._can_mask else None)
            self._check()
            self._bits = bits and self._adjusted(bits)
        return self._bits

    def _adjusted(self, bits: bytes) -> bytes:
        allowed = int.from_bytes(bits, "little")
        if self._ends_with_line and self.may_end():
            allowed |= self._vocabulary.line_breaks
        for run, filler in zip(self._runs, self._vocabulary.filler_masks, strict=True):
            if run >= _MAX_RUN:
                allowed = allowed & ~filler or allowed
        return allowed.to_bytes(len(bits), "little")

    def _allowed_among_likeliest(self, logits: Logits) -> bytes:
        order, allowed = np.argsort(-logits, kind="stable").tolist(), 0
        for first in range(0, len(order), _CANDIDATES):
            candidates = order[first : first + _CANDIDATES]
            allowed = sum(1 << token for token in candidates if self.allows(token))
            self._check()
            if allowed:
                break
        return allowed.to_bytes((len(order) + 31) // 32 * 4, "little")

    def _call(self, method: Callable[[LLMatcher], Result]) -> Result:
        """Call a method of the matcher, and once more under higher limits if it exceeds them.

        llguidance reaches its limits only during an output, when it is too late to refuse. The
        output then goes on without masks, which take the most time.
        """
        result = method(self._matcher)
        if self._can_mask and is_over_limit(self._matcher):
            self._matcher, self._can_mask = self._start.with_higher_limits(), False
            for token in self._tokens:
                self._consume(self._matcher, token)
            result = method(self._matcher)
        return result

    def _check(self) -> None:
        """A matcher that has failed allows the end token, which would pass for a valid end."""
        if self._matcher.is_error():
            cause = failure_of(self._matcher)
            raise RequestError(
                f"The constraint cannot be followed any further: {cause}", self._param
            )
