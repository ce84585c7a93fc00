"""Model families. Each is a record of config keys, tensor names and traits, not a class.

config.py reads a checkpoint's config.json through the record, reader.py finds its tensors, and
decoder.py runs them. They ask about traits, never about a family's name.

To add a family, `replace` the fields that differ from the nearest one here, and list the result in
FAMILIES under its `model_type`. If its layers are wired in a new way, add a trait: a field of
Family if it is fixed, or of Config if config.json sets it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# What a checkpoint's module does in the decoder. The names of the matrices' roles are stored in
# artifacts and hashed into the numerics id, so they cannot change.
Role = Literal[
    # Once in a model
    "embed_tokens",
    "embed_positions",  # only without RoPE
    "project_in",  # optional: from the embedding width to the hidden width
    "final_norm",
    "project_out",  # optional: the reverse of project_in
    "head",
    # In each layer
    "attention_norm",
    "qkv",  # the q, k and v projections, or one matrix that fuses them in that order
    "head_norms",  # optional: the q norm and the k norm, applied to each head
    "attention_out",
    "mlp_norm",  # optional: without it, attention and the MLP run in parallel on one input
    "mlp_in",  # the gate and up projections, or one matrix if the MLP has no gate
    "mlp_out",
]


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that sets one architecture apart from the others."""

    # config.json. Each mapping is keyed by a field of Config. As in transformers, a key that only
    # another family reads has no effect.
    config_keys: Mapping[str, str]
    config_aliases: Mapping[str, str] = field(default_factory=dict)  # preferred keys, if present
    config_defaults: Mapping[str, object]  # those of the family's config class in transformers

    # Wiring
    rotary: bool  # RoPE, which needs `rope_parameters` above. Otherwise learned positions
    interleaved: bool = False  # RoPE pairs neighbouring dimensions (GPT-J), not halves (NeoX)
    first_position: int = 0  # the row of position 0 in the table of learned positions
    centered_norm: bool  # LayerNorm rather than RMSNorm
    sensitive_head: bool = False  # keep the head in 16 bits: int8 there would dominate the error

    # Tensor names: base_prefix + layer_prefix + module + ".weight" or ".bias"
    base_prefix: str  # a regex, stripped where present
    layer_prefix: str  # with {} for the layer's index
    modules: Mapping[Role, tuple[str, ...]]  # a role's matrices are fused at load
    biased: tuple[Role, ...]  # the matrices that have a bias, unless the config turns it off
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    ignored: str  # a regex for stored buffers that are not weights. Other extras are an error

    # Text
    tokenizer_class: str | None = None  # transformers' class, if the checkpoint names none
    fixed_tokenizer_class: bool = False  # use that class whatever the checkpoint names
    llama_dialog: bool = False  # a checkpoint without a chat template gets Llama's format


def _same(*keys: str) -> dict[str, str]:
    """For fields of Config that have the same name in config.json."""
    return {key: key for key in keys}


_COMMON_KEYS = _same("model_type", "vocab_size", "tie_word_embeddings")
_SIZE_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}
_LLAMA_KEYS = {
    **_COMMON_KEYS,
    **_SIZE_KEYS,
    **_same("rope_parameters"),
    "mlp_width": "intermediate_size",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "activation": "hidden_act",
}
_GPT_KEYS = {
    **_COMMON_KEYS,
    "width": "n_embd",
    "mlp_width": "n_inner",
    "layers": "n_layer",
    "heads": "n_head",
    "context": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
    "activation": "activation_function",
}
_LAYER_MATRICES: tuple[Role, ...] = "qkv", "attention_out", "mlp_in", "mlp_out"

LLAMA = Family(
    config_keys=_LLAMA_KEYS | _same("attention_bias", "mlp_bias"),
    config_defaults={
        "context": 2048,
        "norm_epsilon": 1e-6,
        "activation": "silu",
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    },
    rotary=True,
    centered_norm=False,
    llama_dialog=True,
    base_prefix=r"model\.",
    layer_prefix="layers.{}.",
    modules={
        "embed_tokens": ("embed_tokens",),
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention_out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "mlp_in": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp_out": ("mlp.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    },
    biased=_LAYER_MATRICES,
    ignored=r".*rotary_emb\.inv_freq",
)

MISTRAL = replace(
    LLAMA,
    config_keys=_LLAMA_KEYS | _same("sliding_window", "layer_types"),
    config_defaults={
        **LLAMA.config_defaults,
        "context": 131_072,
        "kv_heads": 8,
        "sliding_window": 4096,
    },
    biased=(),
    fixed_tokenizer_class=True,
)

QWEN2 = replace(
    LLAMA,
    config_keys={**MISTRAL.config_keys, **_same("use_sliding_window", "max_window_layers")},
    config_defaults={
        **MISTRAL.config_defaults,
        "context": 32_768,
        "kv_heads": 32,
        "use_sliding_window": False,
        "max_window_layers": 28,
        "attention_bias": True,
    },
    biased=("qkv",),
    tokenizer_class="Qwen2Tokenizer",
    fixed_tokenizer_class=True,
    llama_dialog=False,
)

QWEN3 = replace(
    QWEN2,
    config_keys={**QWEN2.config_keys, **_same("attention_bias")},
    config_defaults={**QWEN2.config_defaults, "head_size": 128, "attention_bias": False},
    biased=("qkv", "attention_out"),
    modules={**QWEN2.modules, "head_norms": ("self_attn.q_norm", "self_attn.k_norm")},
    fixed_tokenizer_class=False,
)

GPT2 = Family(
    config_keys=_GPT_KEYS | _same("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    config_aliases=_SIZE_KEYS,
    config_defaults={
        "context": 1024,
        "norm_epsilon": 1e-5,
        "activation": "gelu_new",
        "tie_word_embeddings": True,
    },
    rotary=False,
    centered_norm=True,
    transposed=True,
    sensitive_head=True,  # its last hidden state has a few huge, nearly constant dimensions
    base_prefix=r"transformer\.",
    layer_prefix="h.{}.",
    modules={
        "embed_tokens": ("wte",),
        "embed_positions": ("wpe",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "attention_out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "mlp_in": ("mlp.c_fc",),
        "mlp_out": ("mlp.c_proj",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
    biased=_LAYER_MATRICES,
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    tokenizer_class="GPT2Tokenizer",
)

GPTJ = Family(
    config_keys=_GPT_KEYS | {"rotary_size": "rotary_dim"},
    config_aliases=_SIZE_KEYS,
    config_defaults={
        **GPT2.config_defaults,
        "context": 2048,
        "rotary_size": 64,
        "rope_parameters": {},
        "tie_word_embeddings": False,
    },
    rotary=True,
    interleaved=True,
    centered_norm=True,
    base_prefix=GPT2.base_prefix,
    layer_prefix=GPT2.layer_prefix,
    modules={
        "embed_tokens": ("wte",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        "attention_out": ("attn.out_proj",),
        "mlp_in": ("mlp.fc_in",),
        "mlp_out": ("mlp.fc_out",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
    biased=("mlp_in", "mlp_out", "head"),
    ignored=GPT2.ignored,
    tokenizer_class="GPT2Tokenizer",
)

OPT = Family(
    config_keys={
        **_COMMON_KEYS,
        **_SIZE_KEYS,
        "embedding_width": "word_embed_proj_dim",
        "mlp_width": "ffn_dim",
        "activation": "activation_function",
        "norm_first": "do_layer_norm_before",
        "no_final_norm": "_remove_final_layer_norm",
        "affine_norms": "layer_norm_elementwise_affine",
        "attention_bias": "enable_bias",
        "mlp_bias": "enable_bias",
    },
    config_defaults={
        "context": 2048,
        "norm_epsilon": 1e-5,
        "activation": "relu",
        "tie_word_embeddings": True,
    },
    rotary=False,
    first_position=2,
    centered_norm=True,
    base_prefix=r"(model\.)?decoder\.",
    layer_prefix="layers.{}.",
    modules={
        "embed_tokens": ("embed_tokens",),
        "project_in": ("project_in",),
        "embed_positions": ("embed_positions",),
        "attention_norm": ("self_attn_layer_norm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention_out": ("self_attn.out_proj",),
        "mlp_norm": ("final_layer_norm",),
        "mlp_in": ("fc1",),
        "mlp_out": ("fc2",),
        "final_norm": ("final_layer_norm",),
        "project_out": ("project_out",),
        "head": ("lm_head",),
    },
    biased=_LAYER_MATRICES,
    ignored="version",
    tokenizer_class="GPT2Tokenizer",
)

FAMILIES = {  # by model_type
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gpt2": GPT2,
    "gptj": GPTJ,
    "opt": OPT,
}
