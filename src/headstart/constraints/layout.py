"""Drafts the punctuation and whitespace of a JSON output from its earlier tokens.

The model chooses its own layout, so a grammar forces only the inside of a key. But a model keeps
to one layout, and repeating it joins the forced tokens into one longer draft. Like any draft, it
is verified, and cannot change the output.
"""

from llguidance import LLMatcher

from headstart.constraints.vocabulary import Vocabulary

_MAX_RUNS = 8


class Layout:
    """The latest runs of punctuation tokens in one output."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._punctuation, self._is_in_value = vocabulary.punctuation, vocabulary.is_in_value
        self._runs: list[list[int]] = []  # of tokens that are all punctuation, the latest first
        self._run: list[int] = []  # the one that the output ends with

    def follow(self, token: int) -> None:
        if token in self._punctuation:
            self._run.append(token)
        elif self._run:
            others = [run for run in self._runs if run != self._run]
            self._runs, self._run = [self._run, *others][:_MAX_RUNS], []

    def draft(self, matcher: LLMatcher, max_tokens: int) -> list[int]:
        """Forced tokens and likely punctuation, up to the next value. The matcher is restored."""
        draft: list[int] = []
        run = self._run
        while len(draft) < max_tokens and (
            more := matcher.compute_ff_tokens() or self._repeat_layout(matcher, run)
        ):
            matcher.consume_tokens(more)
            draft += more
            for token in more:
                run = [*run, token] if token in self._punctuation else []
        if draft:
            matcher.rollback(len(draft))
        return draft[:max_tokens]

    def _repeat_layout(self, matcher: LLMatcher, run: list[int]) -> list[int]:
        if not self._is_in_value(matcher):
            for earlier in self._runs:
                rest = earlier[len(run) :] if earlier[: len(run)] == run else []
                if rest and matcher.validate_tokens(rest) == len(rest):
                    return rest
        return []
