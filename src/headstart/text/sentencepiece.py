"""SentencePiece's tokenizer.model, rebuilt for the library that runs every other vocabulary.

The sentencepiece package does not tell a model's type or normalizer, so its protobuf is read here.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

# Field numbers and constants of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_MODEL_TYPE, _BOS_ID, _EOS_ID = 3, 41, 42
_UNIGRAM, _BPE = 1, 2
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4

_SPACE = "\u2581"


def read_sentencepiece(data: bytes) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the texts of its bos_token, eos_token and unk_token."""
    fields = list(_fields(data))
    entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (_TRAINER, _NORMALIZER))
    texts = [entry[_TEXT].decode() for entry in entries]
    scores = [struct.unpack("<f", entry.get(_SCORE, bytes(4)))[0] for entry in entries]
    kinds = [entry.get(_KIND, _NORMAL) for entry in entries]
    if _UNKNOWN not in kinds:
        raise ValueError("it is no SentencePiece model")
    unknown, has_bytes = kinds.index(_UNKNOWN), _BYTE in kinds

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
        )
    else:
        raise ValueError("only BPE and unigram models are supported")

    tokenizer = Tokenizer(model)
    _handle_spaces(tokenizer, normalizer)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, kind in zip(texts, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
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


def _handle_spaces(tokenizer: Tokenizer, spec: Mapping[int, Any]) -> None:
    before: list[normalizers.Normalizer] = []
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.get(_CHARACTER_MAP):
        before.append(normalizers.Precompiled(spec[_CHARACTER_MAP]))
    if spec.get(_REMOVE_EXTRA_SPACES, True):
        before.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if spec.get(_ADD_DUMMY_PREFIX, True):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1))
    tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(after)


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
