"""A checkpoint's tokenizer, with its special and end tokens."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from headstart.checkpoint import files
from headstart.errors import ModelError, RequestError
from headstart.text.tools import CLOSING_TAG, OPENING_TAG


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_MATCH = 32  # bytes; a longer token is spelt by several instead


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / files.TOKENIZER
        source = files.read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library has no error class of its own
            raise ModelError(f"{path} is damaged ({error}). Download it again.") from None
        self._inner.no_truncation()
        self._inner.no_padding()

        config = files.read_json(folder / files.SPECIAL_TOKENS, optional=True)
        config |= files.read_json(folder / files.TOKENIZER_CONFIG, optional=True)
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
        if str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and not self._byte_level:
            _mark_words_as_transformers_does(self._inner, config)
        # SentencePiece puts a space before a text's first word, and takes it away in decoding.
        self.pads_first_word = bool(self._decoder and self._decoder.decode(["\u2581a"]) == "a")

        self.named_tokens = _named_tokens(config)  # bos_token, eos_token and so on
        self.end_tokens = _configured_end_tokens(folder)
        eos = self._inner.token_to_id(self.named_tokens.get("eos_token", ""))
        if eos is not None:
            self.end_tokens |= {eos}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        # Unlike encode, the batch form releases the GIL and skips the offsets.
        batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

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
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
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


def _mark_words_as_transformers_does(inner: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Llama 2's stored tokenizer adds a space after each special token, and transformers not."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    inner.normalizer = None
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    contents = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def _configured_end_tokens(folder: Path) -> frozenset[int]:
    for name in (files.GENERATION_CONFIG, files.CONFIG):
        stored = files.read_json(folder / name, optional=True).get("eos_token_id")
        if stored is None:
            continue
        tokens = stored if isinstance(stored, list) else [stored]
        if not all(isinstance(token, int) for token in tokens):
            raise ModelError(
                f"eos_token_id in {folder / name} is {stored!r}. Give an integer or a list of them."
            )
        return frozenset(tokens)
    return frozenset()
