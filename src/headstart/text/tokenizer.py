"""A checkpoint's tokenizer, with its special and end tokens."""

import json
import re
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError, RequestError
from headstart.text.tools import CLOSING_TAG, OPENING_TAG
from headstart.text.vocabularies import BYTE_OF_LETTER, read_vocabulary

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_MATCH = 32  # bytes; a longer token is spelt by several instead

# Tokenizing takes a core, and about a hundred times the text in memory.
_HUGE_TEXT, _one_at_a_time = 2**20, threading.Lock()


class Tokenizer:
    def __init__(self, found: Files) -> None:
        # named_tokens has bos_token, eos_token and so on.
        self._inner, self.named_tokens, end_tokens = read_vocabulary(found)
        self._decoder = self._inner.decoder
        stages = json.dumps(json.loads(self._decoder.__getstate__())) if self._decoder else ""
        self._byte_level = '"ByteLevel"' in stages
        self._added = self._inner.get_added_tokens_decoder()
        # Some vocabularies mark these tags as special, but calls are found in the text by them.
        self._special = {
            token
            for token, added in self._added.items()
            if added.special and added.content not in (OPENING_TAG, CLOSING_TAG)
        }
        # SentencePiece puts a space before a text's first word, and takes it away in decoding.
        self.pads_first_word = bool(self._decoder and self._decoder.decode(["\u2581a"]) == "a")

        ends = map(self._inner.token_to_id, end_tokens)
        self.end_tokens = _configured_end_tokens(found) | {end for end in ends if end is not None}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        # Unlike encode, the batch form releases the GIL and skips the offsets.
        with _one_at_a_time if len(text) > _HUGE_TEXT else nullcontext():
            batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def encode_turns(self, text: str) -> list[int]:
        """What lies between start and end tokens is encoded as a text of its own."""
        marks = "|".join(re.escape(self.named_tokens[name]) for name in ("bos_token", "eos_token"))
        parts = filter(None, re.split(f"({marks})", text))
        return [token for part in parts for token in self.encode(part, add_special_tokens=False)]

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell `text` in mid-sequence: no space added, and none of them special."""
        # Behind a line break, so that SentencePiece's first space goes to that instead.
        lead = "\n" if self.pads_first_word else ""
        tokens = self.encode(lead + text, add_special_tokens=False)
        if lead:
            del tokens[: len(self.encode(lead, add_special_tokens=False))]
        data = text.encode()
        if b"".join(map(self.spell, tokens)) == data and self._special.isdisjoint(tokens):
            return tokens
        return self._longest_tokens_first(data)

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.spell, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_first_word else text

    def has_token(self, piece: str) -> bool:
        return self._inner.token_to_id(piece) is not None

    def is_special(self, token: int) -> bool:
        return token in self._special

    def spell(self, token: int) -> bytes:
        """The bytes that a token adds to a text. They need not be whole characters."""
        piece: str | None = self._inner.id_to_token(token)
        if piece is None:  # an embedding table may be padded beyond the vocabulary
            return b""
        if token in self._added or self._decoder is None:
            return piece.encode()
        if self._byte_level:
            if all(letter in BYTE_OF_LETTER for letter in piece):
                return bytes(BYTE_OF_LETTER[letter] for letter in piece)
            return piece.encode()
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        # Decoded behind a letter, since decoders drop the space that opens a text.
        return str(self._decoder.decode(["a", piece]))[1:].encode()

    def _longest_tokens_first(self, data: bytes) -> list[int]:
        tokens = []
        while data:
            beginnings = (data[:end] for end in range(min(len(data), _LONGEST_MATCH), 0, -1))
            found = next(filter(self._token_by_spelling.__contains__, beginnings), None)
            if found is None:
                raise RequestError(f"This model has no token for the byte {data[0]:#04x}.")
            tokens.append(self._token_by_spelling[found])
            data = data[len(found) :]
        return tokens

    @cached_property
    def _token_by_spelling(self) -> dict[bytes, int]:
        tokens = range(self._inner.get_vocab_size())
        return {self.spell(token): token for token in tokens if token not in self._special}


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text has a lone surrogate at character {error.start}. Send valid Unicode."
        ) from None


def _configured_end_tokens(found: Files) -> frozenset[int]:
    for name in (files.GENERATION_CONFIG, files.CONFIG):
        stored = found.json(name).get("eos_token_id")
        if stored is None:
            continue
        tokens = stored if isinstance(stored, list) else [stored]
        if not all(isinstance(token, int) for token in tokens):
            raise ModelError(
                f"eos_token_id in {found.where(name)} is {stored!r}. "
                "Give an integer or a list of them."
            )
        return frozenset(tokens)
    return frozenset()
