"""SentencePiece's tokenizer.model, rebuilt for the library that runs every other vocabulary.

The sentencepiece package does not tell a model's type or normalizer, so its protobuf is read here.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# Field numbers and constants of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_MODEL_TYPE, _BOS_ID, _EOS_ID = 3, 41, 42
_UNIGRAM, _BPE = 1, 2
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4

_SPACE = "\u2581"


def read_sentencepiece(
    data: bytes, renamed: Mapping[int, str], *, legacy: bool = True, add_user_pieces: bool = False
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the texts of its bos_token, eos_token and unk_token.

    With `legacy`, the text after each added token gets a space before it, like a text of its own.
    User-defined pieces are cut out of the text, and are added tokens only with `add_user_pieces`.
    """
    fields = list(_fields(data))
    entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (_TRAINER, _NORMALIZER))
    texts = _rename([entry[_TEXT].decode() for entry in entries], renamed)
    scores = [struct.unpack("<f", entry.get(_SCORE, bytes(4)))[0] for entry in entries]
    kinds = [entry.get(_KIND, _NORMAL) for entry in entries]
    if _UNKNOWN not in kinds:
        raise ValueError("it is no SentencePiece model")
    unknown, has_bytes = kinds.index(_UNKNOWN), _BYTE in kinds
    user_pieces = [text for text, kind in zip(texts, kinds, strict=True) if kind == _USER_DEFINED]

    model: models.Model
    if (model_type := trainer.get(_MODEL_TYPE, _UNIGRAM)) == _UNIGRAM:
        model = models.Unigram(list(zip(texts, scores, strict=True)), unknown, has_bytes)
    elif model_type == _BPE:
        ranks = {texts[i]: -scores[i] for i, kind in enumerate(kinds) if kind == _NORMAL}
        ids = {text: i for i, text in enumerate(texts)}
        model = models.BPE(
            ids,
            merges_by_rank(ranks),
            unk_token=texts[unknown],
            fuse_unk=True,
            byte_fallback=has_bytes,
            ignore_merges=bool(user_pieces) and not add_user_pieces,  # no merge leads to them
        )
    else:
        raise ValueError("only BPE and unigram models are supported")

    tokenizer = Tokenizer(model)
    _set_stages(tokenizer, normalizer, user_pieces, legacy=legacy)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, kind in zip(texts, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL) or (kind == _USER_DEFINED and add_user_pieces)
        ]
    )
    named = {
        "bos_token": trainer.get(_BOS_ID, 1),
        "eos_token": trainer.get(_EOS_ID, 2),
        "unk_token": unknown,
    }
    return tokenizer, {name: texts[i] for name, i in named.items() if i < len(texts)}  # or else -1


def merges_by_rank(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way of joining two pieces into a third, the lowest-ranked result first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=lambda piece: (ranks[piece], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]


def word_decoder(*, drop_first_space: bool) -> decoders.Decoder:
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*stages, decoders.Strip(" ", 1)] if drop_first_space else stages)


def _rename(texts: list[str], renamed: Mapping[int, str]) -> list[str]:
    """A name that another piece keeps is not given out again."""
    kept = {text for i, text in enumerate(texts) if i not in renamed}
    return [
        text if renamed.get(i) in kept else renamed.get(i, text) for i, text in enumerate(texts)
    ]


def _set_stages(
    tokenizer: Tokenizer, spec: Mapping[int, Any], user_pieces: list[str], *, legacy: bool
) -> None:
    changes: list[normalizers.Normalizer] = []
    cuts: list[pre_tokenizers.PreTokenizer] = []
    if spec.get(_CHARACTER_MAP):
        changes.append(normalizers.Precompiled(spec[_CHARACTER_MAP]))
    if spec.get(_REMOVE_EXTRA_SPACES, True):
        changes.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    changes.append(normalizers.Replace(" ", _SPACE))
    if adds_space := bool(spec.get(_ADD_DUMMY_PREFIX, True)):
        scheme = "always" if legacy else "first"
        cuts.append(pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
        if legacy:  # SentencePiece adds its space before another too, and Metaspace does not
            changes.append(normalizers.Replace(Regex(rf"\A{_SPACE}"), 2 * _SPACE))
    if user_pieces:
        pattern = "|".join(map(re.escape, sorted(user_pieces, key=len, reverse=True)))
        cuts.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.normalizer = normalizers.Sequence(changes)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    tokenizer.decoder = word_decoder(drop_first_space=adds_space)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with an integer or the bytes that it holds."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value |= (message[at] & 0x7F) << shift
            at += 1
            if message[at - 1] < 0x80:
                return value
        raise ValueError("a number never ends")

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, len(message) + 1)
        at += size
        if at > len(message):
            raise ValueError("it ends too early")
        yield number, message[at - size : at]
