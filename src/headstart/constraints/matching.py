"""Compiles grammars for one vocabulary, and follows an answer through one, token by token."""

import codecs
import json
import string
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from headstart import _native
from headstart.constraints.grammars import Grammar
from headstart.constraints.stack import on_deep_stack
from headstart.errors import RequestError
from headstart.sampling.params import Logits
from headstart.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64

# A grammar that allows endless whitespace or digits lets a model fill its whole answer with them.
# After this many characters of one kind, it has to move on if the grammar allows anything else.
_LONGEST_RUN = 64
_FILLERS = None, string.digits  # for str.strip, to which None means all of Unicode's whitespace


class _Vocabulary:
    """Ours in the shape that llguidance reads, so that it judges the very bytes that we send."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spell(token) for token in range(size)]
        self.end_tokens = sorted(token for token in tokenizer.end_tokens if 0 <= token < size)
        if not self.end_tokens:
            raise RequestError(
                "This model has no end token, which constraints need. Set eos_token_id in its "
                "generation_config.json."
            )
        self.eos_token_id = self.end_tokens[0]
        self.special_token_ids = [*filter(tokenizer.is_special, range(size)), *self.end_tokens]
        # Those that are not plain text to llguidance, which marks special ones with the byte 0xff.
        self.unusual = {i for i, spelt in enumerate(self.tokens) if not spelt or b"\xff" in spelt}
        self.unusual.update(self.special_token_ids)
        # Part of a character counts as filler, since it may become whitespace.
        texts = {i: spelt.decode(errors="ignore") for i, spelt in enumerate(self.tokens) if spelt}
        self.filler_masks = [
            sum(1 << i for i, text in texts.items() if not text.strip(filler))
            for filler in _FILLERS
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_exactly(text.decode())


class _Start(NamedTuple):
    matcher: LLMatcher  # only ever copied
    forced: list[int]


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, start: _Start, vocabulary: _Vocabulary, param: str) -> None:
        self._start, self._vocabulary, self._param = start, vocabulary, param
        self._matcher = start.matcher.deep_copy()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._runs = [0] * len(_FILLERS)
        # These two are for the present place, once known.
        self._forced: list[int] | None = start.forced
        self._bits: bytes | None = None

    def allows(self, token: int) -> bool:
        """Always agrees with `mask`."""
        if forced := self.forced_tokens():
            return token == forced[0]
        if token in self._vocabulary.unusual or max(self._runs) >= _LONGEST_RUN:
            return bool(self._allowed()[token // 8] >> token % 8 & 1)
        return self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: Logits) -> None:
        _native.mask_logits(logits, self._allowed())

    def accept(self, token: int) -> bool:
        """Move past a token. Returns whether the answer is then complete."""
        self._matcher.consume_token(token)
        self._check()
        self._forced, self._bits = (self._forced or [])[1:] or None, None
        text = self._decoder.decode(self._vocabulary.tokens[token])
        for index, filler in enumerate(_FILLERS):
            before = len(text.rstrip(filler))
            self._runs[index] = len(text) - before + (0 if before else self._runs[index])
        return self._matcher.is_stopped()

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def is_whole(self, text: str) -> bool:
        """Whether `text`, from the start, is an answer that the grammar accepts."""
        matcher = self._start.matcher.deep_copy()
        return matcher.consume_tokens(self._vocabulary(text.encode())) and matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        if self._forced is None:
            self._forced = self._matcher.compute_ff_tokens()
        return self._forced

    def _allowed(self) -> bytes:
        if self._bits is None:
            bits = self._matcher.compute_bitmask()
            self._check()
            for run, filler in zip(self._runs, self._vocabulary.filler_masks, strict=True):
                if run >= _LONGEST_RUN and (others := int.from_bytes(bits, "little") & ~filler):
                    bits = others.to_bytes(len(bits), "little")
            self._bits = bits
        return self._bits

    def _check(self) -> None:
        """A matcher that has failed allows the end token, which would pass for a valid end."""
        if self._matcher.is_error():
            raise RequestError(
                f"The constraint cannot be followed any further: {self._matcher.get_error()}. "
                "Simplify it.",
                self._param,
            )


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocabulary = vocabulary = _Vocabulary(tokenizer, vocab_size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.end_tokens)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: Grammar) -> Constraint:
        try:
            start = self._compiled(grammar.lark)
        except RequestError as error:
            message = f"The constraint from {grammar.param} cannot be enforced: {error}"
            raise RequestError(message, grammar.param) from None
        return Constraint(start, self._vocabulary, grammar.param)

    def _compile(self, lark: str) -> _Start:
        def compile_and_try() -> tuple[_Start, str]:
            # Wrapped, or text that opens with a brace would be read as such a wrapper itself.
            wrapped = json.dumps({"grammars": [{"lark_grammar": lark}]})
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._tokenizer, wrapped, log_level=0, limits=limits)
            matcher.compute_bitmask()  # a grammar that matches nothing fails only now
            start, trial = _Start(matcher, matcher.compute_ff_tokens()), matcher.deep_copy()
            trial.consume_tokens(start.forced[:1])  # and one that forces too much, only now
            # A warning means that some part of the grammar is ignored.
            return start, trial.get_error() or " ".join(matcher.get_grammar_warnings())

        start, problem = on_deep_stack(lark, compile_and_try)
        if problem:
            raise RequestError(problem[:500])
        return start
