"""What transformers' tokenizer classes for encoders do, whatever tokenizer.json says."""

from collections.abc import Mapping

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headstart.checkpoint import files
from headstart.errors import ModelError
from headstart.text.tokenizer_config import TokenizerConfig


def from_word_pieces(text: str, config: TokenizerConfig) -> Tokenizer:
    """vocab.txt: a piece on each line."""
    pieces = {piece: i for i, piece in enumerate(text.removesuffix("\n").split("\n"))}
    unknown = config.named_tokens({}).get("unk_token")
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token=str(unknown or "[UNK]")))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def apply_class(tokenizer: Tokenizer, config: TokenizerConfig, named: Mapping[str, str]) -> None:
    """Set how words are cut, and the special tokens around a text and a pair."""
    name, start, end = config.tokenizer_class, "cls_token", "sep_token"
    if name in ("BertTokenizer", "MPNetTokenizer"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.flag("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif name == "XLMRobertaTokenizer":
        scheme = "always" if config.flag("add_prefix_space", True) else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        start, end = "bos_token", "eos_token"
    if missing := [role for role in (start, end) if role not in named]:
        raise ModelError(
            f"{files.TOKENIZER_CONFIG} removes {missing[0]}, which {name} needs. Name it."
        )
    second = f"$B:1 {end}:1" if name == "BertTokenizer" else f"{end} $B {end}"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} {second}",
        special_tokens=[(role, tokenizer.token_to_id(named[role])) for role in (start, end)],
    )
