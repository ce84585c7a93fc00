"""A family is a record of traits and names. Nothing else in the project asks which one it is."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    config_keys: Mapping[str, str]  # fields of Config: their keys in config.json, where they differ
    config_defaults: Mapping[str, object]  # by field of Config

    rotary: bool  # or else a table of learned positions
    centered_norm: bool  # LayerNorm rather than RMSNorm
    transposed: bool  # a layer's matrices are stored [inputs, outputs]
    sensitive_head: bool  # 8 bits in the output head would dominate the model's error

    base_prefix: str  # on every name but the head's, unless the base model was saved alone
    layer_prefix: str
    modules: Mapping[str, tuple[str, ...]]  # ours: the checkpoint's, joined at load
    ignored: str  # a pattern for stored buffers that are not weights


LLAMA = Family(
    config_keys={
        "width": "hidden_size",
        "mlp_width": "intermediate_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "context": "max_position_embeddings",
        "norm_epsilon": "rms_norm_eps",
        "activation": "hidden_act",
    },
    config_defaults={
        "context": 2048,
        "norm_epsilon": 1e-6,
        "activation": "silu",
        "tie_word_embeddings": False,
    },
    rotary=True,
    centered_norm=False,
    transposed=False,
    sensitive_head=False,
    base_prefix="model.",
    layer_prefix="layers.{}.",
    modules={
        "tokens": ("embed_tokens",),
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention_out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "mlp_in": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp_out": ("mlp.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    },
    ignored=r".*rotary_emb\.inv_freq",
)

GPT2 = Family(
    config_keys={
        "width": "n_embd",
        "mlp_width": "n_inner",
        "layers": "n_layer",
        "heads": "n_head",
        "context": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "activation": "activation_function",
    },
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
    base_prefix="transformer.",
    layer_prefix="h.{}.",
    modules={
        "tokens": ("wte",),
        "positions": ("wpe",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "attention_out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "mlp_in": ("mlp.c_fc",),
        "mlp_out": ("mlp.c_proj",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
)

FAMILIES = {"llama": LLAMA, "gpt2": GPT2}  # by model_type
