"""Compiles grammars for one vocabulary."""

import json
from collections.abc import Callable
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from headstart.constraints.constraint import Constraint, Start, failure_of
from headstart.constraints.grammars import Grammar
from headstart.constraints.stack import on_deep_stack
from headstart.constraints.vocabulary import Vocabulary
from headstart.errors import RequestError
from headstart.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64

# The lexer's work from one mask to the next. Without masks, the second is for a whole answer.
_FUEL, _HIGHER_FUEL = 500_000, 20_000_000
# Above llguidance's defaults, which an object of 1,000 optional keys exceeds.
_ITEMS_IN_ROW, _ITEMS_IN_STEP = 50_000, 200_000


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocabulary = vocabulary = Vocabulary(tokenizer, vocab_size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.end_tokens)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(
        self, grammar: Grammar, *, may_pad: bool = False, ends_with_line: bool = False
    ) -> Callable[[], Constraint]:
        """Returns a cheap function that makes the constraint of one output.

        `may_pad` lets whitespace come before the output, as it does after "Topic:".
        """
        try:
            # If the answer could open with a space of its own, the two could not be told apart.
            if may_pad and grammar.padded and not self._may_open_with_space(grammar):
                grammar = grammar.padded
            start = self._compiled(grammar.lark)
        except RequestError as error:
            message = f"The constraint from {grammar.param} cannot be enforced: {error}"
            raise RequestError(message, grammar.param) from None
        return partial(Constraint, start, self._vocabulary, grammar, ends_with_line=ends_with_line)

    def _may_open_with_space(self, grammar: Grammar) -> bool:
        return not grammar.is_json and self._compiled(grammar.lark).may_open_with_space

    def _compile(self, lark: str) -> Start:
        matcher = self._matcher(lark, _FUEL)
        forced, trial = matcher.compute_ff_tokens(), matcher.deep_copy()
        may_open_with_space = trial.validate_tokens(self._vocabulary(b" ")) > 0
        trial.consume_tokens(forced[:1])  # a grammar that forces too much fails only now
        # A warning means that some part of the grammar is ignored.
        if problem := failure_of(trial) or " ".join(matcher.get_grammar_warnings()):
            raise RequestError(problem[:500])
        return Start(
            matcher, forced, may_open_with_space, partial(self._matcher, lark, _HIGHER_FUEL)
        )

    def _matcher(self, lark: str, fuel: int) -> LLMatcher:
        # Wrapped, or text that opens with a brace would be read as such a wrapper itself.
        wrapped = json.dumps({"grammars": [{"lark_grammar": lark}]})
        limits = LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW,
            step_max_items=_ITEMS_IN_STEP,
            step_lexer_fuel=fuel,
            verbose_errors=False,
        )

        def compile_and_try() -> LLMatcher:
            matcher = LLMatcher(self._tokenizer, wrapped, log_level=0, limits=limits)
            matcher.compute_bitmask()  # a grammar that matches nothing fails only now
            return matcher

        return on_deep_stack(lark, compile_and_try)
