"""Advances a matcher without holding the GIL.

llguidance releases the GIL for a mask, but not to check or consume a token. Under an ambiguous
grammar those take longer with every token, and would pause all other streams. Its executor does
release the GIL, provided that it is given at least two matchers.
"""

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from headstart.constraints.matching import is_over_limit


class ParallelConsumer:
    """It has a thread of its own, so only an output that has proved slow gets one."""

    def __init__(self) -> None:
        self._executor = LLExecutor(num_threads=1)
        self._second = LLMatcher(LLTokenizer("byte"), 'start: "a"', log_level=0)

    def consume(self, matcher: LLMatcher, token: int) -> bool:
        return self._executor.consume_token_par([(matcher, token), (self._second, 0)])[0]

    def allows(self, matcher: LLMatcher, token: int) -> bool:
        if self.consume(trial := matcher.deep_copy(), token):
            return True
        # Over a limit, the matcher itself has to fail, so that its owner finds out.
        return is_over_limit(trial) and matcher.validate_tokens([token]) == 1
