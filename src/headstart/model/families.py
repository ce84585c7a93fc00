"""A family is a record of traits and names. Nothing else in the project asks which one it is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    config_keys: Mapping[str, str]  # fields of Config: their keys in config.json, where they differ
    config_defaults: Mapping[str, object]  # by field of Config

    rotary: bool  # or else a table of learned positions
    interleaved: bool = False  # neighbouring dimensions rotate together, rather than two halves
    first_position: int = 0  # its row in the table
    sliding_window: Literal["never", "always", "if asked"] = "never"
    centered_norm: bool  # LayerNorm rather than RMSNorm
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    sensitive_head: bool = False  # 8 bits in the output head would dominate the model's error
    llama_dialog: bool = False  # a checkpoint without a chat template gets Llama's format

    base_prefix: str  # a pattern: on every name but the head's, unless the base was saved alone
    layer_prefix: str
    # Ours: the checkpoint's, joined at load. Without an mlp_norm, attention and the MLP both read
    # the attention_norm's output, side by side.
    modules: Mapping[str, tuple[str, ...]]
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
    llama_dialog=True,
    base_prefix=r"model\.",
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

MISTRAL = replace(
    LLAMA, config_defaults={**LLAMA.config_defaults, "context": 131_072}, sliding_window="always"
)

QWEN2 = replace(
    LLAMA,
    config_defaults={**LLAMA.config_defaults, "context": 32_768, "max_window_layers": 28},
    sliding_window="if asked",
    llama_dialog=False,
)

QWEN3 = replace(
    QWEN2,
    config_defaults={**QWEN2.config_defaults, "head_size": 128},
    modules={**QWEN2.modules, "head_norms": ("self_attn.q_norm", "self_attn.k_norm")},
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
    base_prefix=r"transformer\.",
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

GPTJ = Family(
    config_keys={**GPT2.config_keys, "rotary_size": "rotary_dim"},
    config_defaults={
        **GPT2.config_defaults,
        "context": 2048,
        "rotary_size": 64,
        "tie_word_embeddings": False,
    },
    rotary=True,
    interleaved=True,
    centered_norm=True,
    base_prefix=GPT2.base_prefix,
    layer_prefix=GPT2.layer_prefix,
    modules={
        "tokens": ("wte",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        "attention_out": ("attn.out_proj",),
        "mlp_in": ("mlp.fc_in",),
        "mlp_out": ("mlp.fc_out",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
    ignored=GPT2.ignored,
)

OPT = Family(
    config_keys={
        "width": "hidden_size",
        "embedding_width": "word_embed_proj_dim",
        "mlp_width": "ffn_dim",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "context": "max_position_embeddings",
        "activation": "activation_function",
        "norm_first": "do_layer_norm_before",
        "no_final_norm": "_remove_final_layer_norm",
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
        "tokens": ("embed_tokens",),
        "project_in": ("project_in",),
        "positions": ("embed_positions",),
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
