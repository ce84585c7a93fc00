"""Tiny random encoders, written by transformers and sentence-transformers, their references."""

import json

import torch
import transformers
from checkpoints import PROSE
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

_SIZES = {
    "hidden_size": 72,
    "num_attention_heads": 3,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "max_position_embeddings": 300,
}
_ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_TEXTS = [PROSE[:5000], "héllo Wörld 世界 " * 40]


def _word_pieces(special):
    words = sorted(set(PROSE[:5000].lower().split()), key=lambda word: (len(word), word))
    letters = sorted(set("".join(_TEXTS).lower()) - {" "})
    pieces = [*special, *letters, *(f"##{each}" for each in letters), *words[:250]]
    return {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}


def _tokenizer(family):
    if family == "bert":
        return transformers.BertTokenizer(
            _word_pieces(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
        )
    if family == "mpnet":
        return transformers.MPNetTokenizer(_word_pieces([*_ROBERTA_TOKENS, "[UNK]"]))
    if family == "xlm-roberta":
        pieces = [p for p in _word_pieces([]) if not p.startswith("##")]
        pieces = [*_ROBERTA_TOKENS, "▁", *(p if len(p) == 1 else f"▁{p}" for p in pieces)]
        return transformers.XLMRobertaTokenizer([(piece, -5.0) for piece in pieces])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=390,
        special_tokens=_ROBERTA_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_TEXTS, trainer)
    stored = json.loads(tokenizer.to_str())["model"]
    return transformers.RobertaTokenizer(stored["vocab"], [*map(tuple, stored["merges"])])


def write_encoder(folder, family="bert", *, cross_encoder=False, **changes):
    """Without modules.json, so an embedding is the mean of the hidden states."""
    tokenizer = _tokenizer(family)
    tokenizer.model_max_length = 256
    if "roberta" in family:
        changes = {"type_vocab_size": 1} | changes
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), num_labels=1, **_SIZES | changes
    )
    torch.manual_seed(0)
    kind = (
        transformers.AutoModelForSequenceClassification if cross_encoder else transformers.AutoModel
    )
    model = kind.from_config(config)
    # The usual initial values (tiny weights, unit gains, zero biases) would hide most mistakes.
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:
            parameter.data.normal_(0, 1)
        elif parameter.ndim == 2:
            parameter.data.normal_(0, 1.2 / config.hidden_size**0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def add_modules(
    folder, pooling="mean", *, dense=(), normalize=True, include_prompt=True, **options
):
    """Save the model again as sentence-transformers does. `options` are such as `prompts`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(folder))
    stages = [transformer]
    stages += [modules.Pooling(transformer.get_embedding_dimension(), pooling, include_prompt)]
    for width in dense:
        stages += [modules.Dense(stages[-1].get_embedding_dimension(), width)]
    stages += [modules.Normalize()] * normalize
    model = SentenceTransformer(modules=stages, device="cpu", **options)
    model.save(str(saved := folder.with_name(f"{folder.name}-pooled")), create_model_card=False)
    return saved
