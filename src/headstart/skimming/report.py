"""What skimming read of a request, and what it skipped."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """Characters `start` to `end` of one text of the request, counted in code points."""

    source: str
    """Such as "prompt", "messages[2].content", "messages[2].content[1].text" or "documents[3]"."""
    start: int
    end: int


@dataclass(frozen=True)
class Skim:
    """What skimming did with a request."""

    skipped_tokens: int
    """How much shorter the texts became. An estimate if they have over 500,000 characters."""
    spans: tuple[Span, ...]
    """What was read of the long texts, in order. Empty if they were read whole."""
    read_whole: str | None
    """Why nothing was skipped, as a sentence. None if something was."""
    question: str
    """What the text was searched for, with one question on each line."""


class ReadWhole(Exception):  # noqa: N818  # an outcome, not an error
    """Ends skimming at any stage. Its message becomes `Skim.read_whole`."""
