"""How many prompt tokens a step may read, from how long steps have been taking."""

from typing import Protocol


class Budget(Protocol):
    def prompt_tokens(self, streams: int) -> int:
        """At least 1, for a step that also decodes `streams` requests."""

    def record(self, tokens: int, seconds: float) -> None:
        """Learn from a finished step."""


class TimedBudget:
    # Beyond 512 tokens the kernels gain nothing; below 32 the step would be spent reading weights.
    MOST_TOKENS, LEAST_TOKENS = 512, 32
    # A running stream pauses for a whole step. With none, only arrivals and cancellations wait.
    STREAMING_SECONDS, QUIET_SECONDS = 0.2, 2.0

    def __init__(self) -> None:
        self._tokens_per_second = 250.0  # a cautious guess, replaced by the first long step

    def prompt_tokens(self, streams: int) -> int:
        seconds = self.STREAMING_SECONDS if streams else self.QUIET_SECONDS
        affordable = int(seconds * self._tokens_per_second) - streams
        return max(self.LEAST_TOKENS, min(affordable, self.MOST_TOKENS))

    def record(self, tokens: int, seconds: float) -> None:
        # The latest step predicts best: a token's cost grows with its position in the prompt.
        if tokens >= self.LEAST_TOKENS and seconds > 0:
            self._tokens_per_second = tokens / seconds
