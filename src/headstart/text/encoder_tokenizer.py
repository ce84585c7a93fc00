"""Tokenizes the texts and pairs of an embedding model or a cross-encoder, many at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError
from headstart.text import windows
from headstart.text.tokenizer import check_unicode
from headstart.text.vocabularies import read_vocabulary

_CHARACTERS_PER_TOKEN = 8  # generous
_CUT_TOKENS = 128  # more than cutting a text in mid-word can change


class Pair(NamedTuple):
    token_ids: list[int]
    second_start: int | None  # the first token whose type is 1, if any has that type


class EncoderTokenizer:
    """Adds the special tokens itself, so that a query is tokenized once for all its documents."""

    def __init__(self, found: Files, *, lowercase: bool = False) -> None:
        self.inner = inner = read_vocabulary(found).tokenizer
        if lowercase:
            stages = [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
            inner.normalizer = normalizers.Sequence(stages)
        config = found.json(files.TOKENIZER_CONFIG)
        limit = config.get("model_max_length")
        self.max_length = int(limit) if isinstance(limit, int | float) and limit < 2**30 else None
        self._cuts_left = config.get("truncation_side") == "left"
        self._has_types = "token_type_ids" in (
            config.get("model_input_names") or ["token_type_ids"]
        )
        try:
            self._before, self._after = windows.special_tokens(inner)
            self._pair = _pair_template(inner)
        except Exception as error:  # the library has no error class of its own
            raise ModelError(
                f"The tokenizer of {found.location} is damaged ({error}). Download it again."
            ) from None

    @property
    def num_special_tokens(self) -> int:
        return len(self._before) + len(self._after)

    @property
    def num_pair_tokens(self) -> int:
        return sum(map(len, self._pair[:3]))

    def encode(self, texts: Sequence[str], limit: int) -> Iterator[list[int]]:
        """Without special tokens. Of a text beyond `limit`, only some more than that are given."""
        size = _CHARACTERS_PER_TOKEN * (limit + _CUT_TOKENS)
        count = max(1, 8 * windows.WINDOW_CHARACTERS // size)  # which bounds the library's memory
        for first in range(0, len(texts), count):
            some = texts[first : first + count]
            parts = [self._part(text, size) for text in some]
            for part in parts:
                check_unicode(part)
            encodings = self.inner.encode_batch_fast(parts, add_special_tokens=False)
            for text, encoding in zip(some, encodings, strict=True):
                ids, tried = encoding.ids, size
                while tried < len(text) and len(ids) <= limit + _CUT_TOKENS:  # mostly whitespace
                    check_unicode(part := self._part(text, tried := 4 * tried))
                    ids = windows.encode(self.inner, part, add_special_tokens=False)
                yield ids

    def single(self, ids: list[int], limit: int) -> list[int]:
        """With its special tokens, and cut to `limit` in all."""
        return self._before + self._cut(ids, limit - self.num_special_tokens) + self._after

    def pair(self, first: list[int], second: list[int], limit: int) -> Pair:
        """With its special tokens. The longer text is cut first, as transformers does it."""
        (before, between, after, typed), room = self._pair, limit - self.num_pair_tokens
        if len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            sizes = (shorter, room - shorter)[:: -1 if len(first) > len(second) else 1]
            first, second = self._cut(first, sizes[0]), self._cut(second, sizes[1])
        head = before + first + between
        return Pair(head + second + after, len(head) if typed and self._has_types else None)

    def num_prompt_tokens(self, prompt: str) -> int:
        """How many tokens at the start of a text belong to this prompt, or come before it."""
        return len(self._before) + len(windows.encode(self.inner, prompt, add_special_tokens=False))

    def _part(self, text: str, size: int) -> str:
        return text[-size:] if self._cuts_left else text[:size]

    def _cut(self, ids: list[int], size: int) -> list[int]:
        return ids[max(0, len(ids) - size) :] if self._cuts_left else ids[:size]


def _pair_template(tokenizer: Tokenizer) -> tuple[list[int], list[int], list[int], bool]:
    """The tokens before, between and after two texts, and whether the second has type 1."""
    sample, parts = tokenizer.encode("a", "a"), [list[int](), list[int](), list[int]()]
    place = 0
    for token, sequence in zip(sample.ids, sample.sequence_ids, strict=True):
        if sequence is None:
            parts[place].append(token)
        else:
            place = sequence + 1
    return parts[0], parts[1], parts[2], sample.type_ids[-1] == 1
