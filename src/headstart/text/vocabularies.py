"""Builds a tokenizer from whichever form of vocabulary a checkpoint has."""

import base64
import re
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError
from headstart.text.sentencepiece import merges_by_rank, read_sentencepiece


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF_LETTER = _byte_level_alphabet()

# How Llama 3 and Qwen cut a text into words. They differ in how many digits make one.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RANKS = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")
# Those of the 256 tokens after Llama 3's ranks that have a use, by their distance from them.
_LLAMA_3_TOKENS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}

Json = dict[str, Any]


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    end_tokens: list[str]


def read_vocabulary(found: Files) -> Vocabulary:
    if not found.vocabulary:
        raise ModelError(
            f"{found.place} has no tokenizer. Add its {files.TOKENIZER}, its "
            f"{files.TOKENIZER_MODEL}, or its {files.VOCABULARY} and {files.MERGES}."
        )
    config, older = found.json(files.TOKENIZER_CONFIG), found.json(files.SPECIAL_TOKENS)
    weaker, stronger = (older, config) if "added_tokens_decoder" in config else (config, older)
    config = weaker | {key: value for key, value in stronger.items() if _content(value) != ""}
    try:
        vocabulary = _build(found, config)
    except ModelError:
        raise
    except Exception as error:  # the library has no error class of its own
        places = " or ".join(map(found.where, found.vocabulary))
        raise ModelError(f"{places} is damaged ({error}). Download it again.") from None
    tokenizer = vocabulary.tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and not (tokenizer.decoder and b'"ByteLevel"' in tokenizer.decoder.__getstate__()):
        _mark_words_as_transformers_does(tokenizer, config)
    return vocabulary


def _build(found: Files, config: Json) -> Vocabulary:
    named, ends, name = _named_tokens(config), [], found.vocabulary[0]
    added = _added_tokens(found, config)
    if name == files.TOKENIZER:
        tokenizer = Tokenizer.from_str(found.text(name))
        tokenizer.add_tokens(
            [t for _, t in sorted(added.items()) if tokenizer.token_to_id(t.content) is None]
        )
        ids = {
            f"{kind}_token": found.json(files.CONFIG).get(f"{kind}_token_id")
            for kind in ("bos", "eos")
        }
        texts = {k: tokenizer.id_to_token(i) for k, i in ids.items() if type(i) is int and i >= 0}
        named = {key: text for key, text in texts.items() if text} | named
        return Vocabulary(tokenizer, named, [_named_tokens(config).get("eos_token", "")])

    if name == files.VOCABULARY:
        tokenizer = _from_merges(found, config, added)
        usual = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    elif _RANKS.match(found.data(name)):
        tokenizer = _from_ranks(found.data(name))
        usual = {"bos_token": _LLAMA_3_TOKENS[0], "eos_token": _LLAMA_3_TOKENS[1]}
        ends = [_LLAMA_3_TOKENS[8], _LLAMA_3_TOKENS[9]]
    else:
        tokenizer, usual = read_sentencepiece(found.data(name))
    named = {k: v for k, v in usual.items() if tokenizer.token_to_id(v) is not None} | named
    special = [*named.values(), *map(_content, config.get("additional_special_tokens") or ())]
    tokenizer.add_tokens([token for _, token in sorted(added.items())])
    tokenizer.add_special_tokens(special)
    _add_start_and_end(tokenizer, named, {"add_bos_token": name != files.VOCABULARY} | config)
    return Vocabulary(tokenizer, named, [*ends, named.get("eos_token", "")])


def _from_merges(found: Files, config: Json, added: dict[int, AddedToken]) -> Tokenizer:
    pieces = found.json(files.VOCABULARY) | {token.content: i for i, token in added.items()}
    lines = filter(None, re.sub(r"\A#version.*", "", found.text(files.MERGES)).split("\n"))
    merges = [(left, right) for left, right in (line.rstrip(" ").split(" ") for line in lines)]
    kind = config.get("tokenizer_class") or found.json(files.CONFIG).get("model_type")
    is_qwen = str(kind).lower().startswith("qwen")
    padded = bool(config.get("add_prefix_space"))
    tokenizer = _byte_level(models.BPE(pieces, merges), _WORDS % 1 if is_qwen else None, padded)
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _from_ranks(data: bytes) -> Tokenizer:
    """Llama 3's tokenizer.model: each line has a token's bytes in base64, and its rank."""
    letter_of = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(letter_of): int(rank)
        for token, rank in map(bytes.split, filter(None, data.splitlines()))
    }
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks have gaps")
    tokenizer = _byte_level(
        models.BPE(ranks, merges_by_rank(ranks), ignore_merges=True), _WORDS % 3
    )
    tokenizer.add_special_tokens([_LLAMA_3_TOKENS.get(i, f"<|reserved_{i}|>") for i in range(256)])
    return tokenizer


def _byte_level(model: models.Model, words: str | None, padded: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(model)
    stages = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=padded, use_regex=not words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*stages, as_letters])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _added_tokens(found: Files, config: Json) -> dict[int, AddedToken]:
    added = {i: AddedToken(content) for content, i in found.json(files.ADDED_TOKENS).items()}
    for number, fields in (config.get("added_tokens_decoder") or {}).items():
        added[int(number)] = AddedToken(**{k: v for k, v in fields.items() if k != "__type"})
    return added


def _add_start_and_end(tokenizer: Tokenizer, named: dict[str, str], config: Json) -> None:
    wanted = [
        name for name in ("bos_token", "eos_token") if name in named and config.get(f"add_{name}")
    ]
    before, after = ([name] * (name in wanted) for name in ("bos_token", "eos_token"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, tokenizer.token_to_id(named[name])) for name in wanted],
    )


def _mark_words_as_transformers_does(tokenizer: Tokenizer, config: Json) -> None:
    """Llama 2's stored tokenizer adds a space after each special token, and transformers not."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _named_tokens(config: Json) -> dict[str, str]:
    contents = {name: _content(value) for name, value in config.items() if name.endswith("_token")}
    return {
        name: content for name, content in contents.items() if content and isinstance(content, str)
    }


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
