"""Compiles a Lark grammar into an llguidance matcher, under our limits on its work."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headstart.constraints.grammars import Grammar
from headstart.constraints.stack import on_deep_stack
from headstart.errors import RequestError

# The lexer's work from one mask to the next. Without masks, the second is for a whole output.
_FUEL, _HIGHER_FUEL = 500_000, 20_000_000
# Above llguidance's defaults, which an object of 1,000 optional keys exceeds.
_ITEMS_IN_ROW, _ITEMS_IN_STEP = 50_000, 200_000

_OVER_LIMIT = re.compile(r"too many (expressions|states|items)|items; max is", re.IGNORECASE)


class CompiledGrammar(NamedTuple):
    """A grammar at its start. All the outputs that follow it share this."""

    grammar: Grammar
    matcher: LLMatcher  # only ever copied
    forced_tokens: list[int]
    with_higher_limits: Callable[[], LLMatcher]
    # Copies of a matcher share one lock. This is the work that may hold it on another thread.
    offloaded: set[object]


def compile_grammar(grammar: Grammar, tokenizer: LLTokenizer) -> CompiledGrammar:
    try:
        matcher = _matcher(tokenizer, grammar.lark, _FUEL)
        forced, trial = matcher.compute_ff_tokens(), matcher.deep_copy()
        trial.consume_tokens(forced[:1])  # a grammar that forces too much fails only now
        # A warning means that some part of the grammar is ignored.
        if problem := failure_of(trial) or " ".join(matcher.get_grammar_warnings()):
            raise RequestError(problem[:500])
    except RequestError as error:
        message = f"The constraint from {grammar.param} cannot be enforced: {error}"
        raise RequestError(message, grammar.param) from None
    with_higher_limits = partial(_matcher, tokenizer, grammar.lark, _HIGHER_FUEL)
    return CompiledGrammar(grammar, matcher, forced, with_higher_limits, set())


def is_over_limit(matcher: LLMatcher) -> bool:
    return bool(_OVER_LIMIT.search(matcher.get_error()))


def failure_of(matcher: LLMatcher) -> str:
    """Why the matcher has failed, if it has."""
    if is_over_limit(matcher):
        return (
            "it is too complex. Use fewer alternatives and smaller counts, and avoid a repetition "
            "inside another."
        )
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    if "NoExtension" in error:
        return "no text can continue the answer. Check that every rule can come to an end."
    return error


def _matcher(tokenizer: LLTokenizer, lark: str, fuel: int) -> LLMatcher:
    # Wrapped, or text that opens with a brace would be read as such a wrapper itself.
    wrapped = json.dumps({"grammars": [{"lark_grammar": lark}]})
    limits = LLParserLimits(
        max_items_in_row=_ITEMS_IN_ROW,
        step_max_items=_ITEMS_IN_STEP,
        step_lexer_fuel=fuel,
        verbose_errors=False,
    )

    def compile_and_try() -> LLMatcher:
        matcher = LLMatcher(tokenizer, wrapped, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that matches nothing fails only now
        return matcher

    return on_deep_stack(lark, compile_and_try)
