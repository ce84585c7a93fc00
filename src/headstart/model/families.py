"""A family is a record of traits and names. Nothing else in the project asks which one it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Family:
    # The fields of Config that this family reads, and their keys in config.json. As in
    # transformers, a key that only another family reads has no effect.
    config_keys: Mapping[str, str]
    config_aliases: Mapping[str, str] = field(default_factory=dict)  # win over those, if present
    config_defaults: Mapping[str, object]  # by field of Config

    rotary: bool  # or else a table of learned positions
    interleaved: bool = False  # neighbouring dimensions rotate together, rather than two halves
    first_position: int = 0  # its row in the table
    centered_norm: bool  # LayerNorm rather than RMSNorm
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    sensitive_head: bool = False  # 8 bits in the output head would dominate the model's error
    llama_dialog: bool = False  # a checkpoint without a chat template gets Llama's format

    base_prefix: str  # a pattern: on every name but the head's, unless the base was saved alone
    layer_prefix: str
    # Ours: the checkpoint's, joined at load. Without an mlp_norm, attention and the MLP both read
    # the attention_norm's output, side by side.
    modules: Mapping[str, tuple[str, ...]]
    biased: tuple[str, ...]  # the matrices that have a bias, unless the config turns it off
    ignored: str  # a pattern for stored buffers that are not weights


def _same(*keys: str) -> dict[str, str]:
    """Keys that have the names of their fields."""
    return {key: key for key in keys}


_COMMON_KEYS = _same("model_type", "vocab_size", "tie_word_embeddings")
_DEFAULT_SIZES = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}
_LLAMA_KEYS = {
    **_COMMON_KEYS,
    **_DEFAULT_SIZES,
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
_LAYER_MATRICES = "qkv", "attention_out", "mlp_in", "mlp_out"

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
    llama_dialog=False,
)

QWEN3 = replace(
    QWEN2,
    config_keys={**QWEN2.config_keys, **_same("attention_bias")},
    config_defaults={**QWEN2.config_defaults, "head_size": 128, "attention_bias": False},
    biased=("qkv", "attention_out"),
    modules={**QWEN2.modules, "head_norms": ("self_attn.q_norm", "self_attn.k_norm")},
)

GPT2 = Family(
    config_keys=_GPT_KEYS | _same("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    config_aliases=_DEFAULT_SIZES,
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
)

GPTJ = Family(
    config_keys=_GPT_KEYS | {"rotary_size": "rotary_dim"},
    config_aliases=_DEFAULT_SIZES,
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
)

OPT = Family(
    config_keys={
        **_COMMON_KEYS,
        **_DEFAULT_SIZES,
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
