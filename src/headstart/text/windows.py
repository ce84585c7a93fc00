"""Tokenizes a long text in overlapping windows, with the same ids as if it were done at once.

The tokenizers library takes up to 340 bytes for each character, which is gigabytes for a body of
the largest size. A window's tokens may be wrong near its ends. So two windows are joined only where
they agree on the middle of their overlap, and there only between two words, since the model
tokenizes each word by itself.

Some tokenizers, such as Llama 2's, take a whole text as one word. With BPE, their windows can be
joined at any token that they share: a list of tokens is what BPE makes of its text if and only if
each adjacent pair is, and each pair is then from one of the windows. Any other gets the whole text.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import takewhile
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer, models

from headstart.errors import Fault, RequestError

WINDOW_CHARACTERS = 2**17
_MAX_WINDOW_CHARACTERS = 2**20  # a window doubles for as long as it cannot be joined to the next
_OVERLAP_CHARACTERS = 4096
_MIN_SHARED_WORDS = 3  # a pattern that splits words may look ahead into the next one

_one_at_a_time = threading.Lock()  # for the windows that have grown


class Span(NamedTuple):
    """The tokens that one window contributes."""

    start: int  # of the window, in the text
    encoding: Encoding
    used: slice


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    starts_word: bool


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    if len(text) <= WINDOW_CHARACTERS:
        # Unlike encode, the batch form releases the GIL and skips the offsets.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return ids
    ids, after = special_tokens(tokenizer) if add_special_tokens else ([], [])
    shared: dict[int, int] = {}  # so that each token takes a pointer, and not an int of its own
    for span in spans(tokenizer, text):
        found = span.encoding.ids[span.used]
        ids += map(shared.setdefault, found, found)
    ids += after
    return ids


def special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer adds before a text, and those that it adds after it."""
    sample = tokenizer.encode("a")
    is_added = sample.special_tokens_mask
    num_before = len(list(takewhile(bool, is_added)))
    return sample.ids[:num_before], sample.ids[len(sample) - sum(is_added[num_before:]) :]


def spans(tokenizer: Tokenizer, text: str) -> Iterator[Span]:
    """In order. Together they have every token of the text once, without any special tokens."""
    can_be_cut = isinstance(tokenizer.model, models.BPE) or _splits_words(tokenizer)
    window, first = _Window(tokenizer, text, 0, WINDOW_CHARACTERS if can_be_cut else len(text)), 0
    while window.end < len(text):
        if seam := _find_seam(window):
            last, following, next_first = seam
            yield Span(window.start, window.encoding, slice(first, last))
            window, first = following, next_first
        else:
            window = window.doubled()
    yield Span(window.start, window.encoding, slice(first, None))


class _Window:
    """A part of a text, tokenized by itself. Positions are those of the whole text."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, size: int) -> None:
        self._tokenizer, self._text = tokenizer, text
        self.start, self.end = start, min(start + size, len(text))
        with _one_at_a_time if size > WINDOW_CHARACTERS else nullcontext():
            (self.encoding,) = tokenizer.encode_batch(
                [text[start : self.end]], add_special_tokens=False
            )

    def following(self, start: int) -> "_Window":
        return _Window(self._tokenizer, self._text, start, WINDOW_CHARACTERS)

    def doubled(self) -> "_Window":
        if (size := self.end - self.start) >= _MAX_WINDOW_CHARACTERS:
            raise RequestError(
                f"The text has {_MAX_WINDOW_CHARACTERS} characters with too few breaks between "
                "words. That is the most that can be tokenized at once. Split it.",
                "prompt",
                Fault.TOO_LONG,
            )
        del self.encoding
        return _Window(self._tokenizer, self._text, self.start, 2 * size)

    def tokens_between(self, start: int, end: int) -> dict[int, _Token]:
        """Those that start there, by their index in the window."""
        encoding, ids = self.encoding, self.encoding.ids
        indices = range(len(ids))
        first, last = (bisect_left(indices, (at, at), key=self._place) for at in (start, end))
        any_token = not _splits_words(self._tokenizer)
        tokens = {}
        for index in range(max(1, first), last):
            starts_word = any_token or encoding.token_to_word(index) != encoding.token_to_word(
                index - 1
            )
            tokens[index] = _Token(ids[index], *self._place(index), starts_word)
        return tokens

    def _place(self, index: int) -> tuple[int, int]:
        offsets = self.encoding.token_to_chars(index)
        assert offsets, "only an added special token has none"
        return self.start + offsets[0], self.start + offsets[1]


def _find_seam(window: _Window) -> tuple[int, _Window, int] | None:
    """The index at which to leave this window, the next one, and the index at which to enter it."""
    overlap, margin = window.end - _OVERLAP_CHARACTERS, _OVERLAP_CHARACTERS // 4
    # At a word, so that both windows group a long number's digits alike.
    near = window.tokens_between(overlap - margin, overlap).values()
    following = window.following(next((each.start for each in near if each.starts_word), overlap))
    ours, theirs = (
        each.tokens_between(overlap + margin, window.end - margin) for each in (window, following)
    )
    words = [index for index, token in ours.items() if token.starts_word]
    if len(words) < _MIN_SHARED_WORDS or list(ours.values()) != list(theirs.values()):
        return None
    return words[0], following, words[0] - min(ours) + min(theirs)


def _splits_words(tokenizer: Tokenizer) -> bool:
    return len(set(tokenizer.encode("a b, 1", add_special_tokens=False).word_ids)) > 1
