"""Reads a model's sizes and options from config.json, with the same defaults as transformers."""

from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError
from headstart.model.encoder.families import ENCODER_FAMILIES, encoder_family
from headstart.model.families import FAMILIES, Family
from headstart.model.rope import Rope, gather_rope

ActivationName = Literal["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"]

# Null usually means the same as an absent key. For these it turns the family's default off.
_NULLABLE = "kv_heads", "sliding_window"


class Config(BaseModel, allow_inf_nan=False):
    """A model's hyperparameters, under one set of names for all families.

    Field names and defaults are hashed into the numerics id, so changing one orphans users' disk
    caches. A new field is safe if its default gives the old behaviour.
    """

    model_type: str
    vocab_size: PositiveInt
    width: PositiveInt  # hidden_size
    embedding_width: PositiveInt = Field(default_factory=lambda given: given["width"])
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt = Field(default_factory=lambda given: given["heads"])
    head_size: PositiveInt = Field(default_factory=lambda given: given["width"] // given["heads"])
    rotary_size: PositiveInt = Field(default_factory=lambda given: given["head_size"])
    mlp_width: PositiveInt = Field(default_factory=lambda given: 4 * given["width"])
    context: PositiveInt  # max_position_embeddings
    norm_epsilon: PositiveFloat
    norm_first: bool = True  # pre-norm. Otherwise each norm follows its residual sum
    no_final_norm: bool = False
    activation: ActivationName
    tie_word_embeddings: bool
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    rope_parameters: Rope | None = None
    use_sliding_window: bool = Field(default=True, exclude=True)  # if not, sliding_window is None
    sliding_window: PositiveInt | None = None
    max_window_layers: int = 0  # the number of leading layers without a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None  # overrides it
    # These only select which stored tensors are used. The numerics id hashes those tensors
    # themselves, so the flags are excluded from it.
    attention_bias: bool = Field(default=True, exclude=True)
    mlp_bias: bool = Field(default=True, exclude=True)
    affine_norms: bool = Field(default=True, exclude=True)  # False: norms have no gain or bias

    @field_validator("sliding_window", mode="before")
    @classmethod
    def _drop_unused_window(cls, window: object, info: ValidationInfo) -> object:
        return window if info.data.get("use_sliding_window") else None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"is invalid: {self.kv_heads} KV heads do not divide {self.heads} heads. "
                "Correct num_key_value_heads."
            )
        if self.rope_parameters and self.rotary_size not in range(0, self.head_size + 1, 2):
            raise ValueError(
                f"is invalid: a head of {self.head_size} cannot rotate {self.rotary_size} "
                "dimensions in pairs. Correct or replace it."
            )
        if self.sliding_window and self.layer_types and len(self.layer_types) != self.layers:
            raise ValueError(
                f"has {len(self.layer_types)} layer_types for {self.layers} layers. "
                "Give one for each layer."
            )
        return self

    def window(self, layer: int) -> int | None:
        """The layer's sliding window, counting the query's own token. None for full attention."""
        if self.sliding_window and self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if layer >= self.max_window_layers else None

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


def read_config(found: Files) -> tuple[Family, Config]:
    path, stored = found.where(files.CONFIG), found.json(files.CONFIG)
    family = FAMILIES.get(str(stored.get("model_type")))
    if encoder_family(found):
        raise ModelError(
            f"{path} describes an encoder, which embeds or reranks, but generates nothing. "
            "Use it with `headstart serve`, LLM.embed or LLM.rerank."
        )
    if family is None:
        raise ModelError(
            f"The architecture {stored.get('model_type')!r} (model_type in {path}) is not "
            f"supported. Use a model of one of these types: "
            f"{', '.join([*FAMILIES, *ENCODER_FAMILIES])}."
        )
    _refuse_unsupported(stored, path)

    keys = dict(family.config_keys)
    keys |= {field: key for field, key in family.config_aliases.items() if key in stored}
    values = dict(family.config_defaults)
    for field, key in keys.items():
        if stored.get(key) is not None:
            values[field] = stored[key]
        elif key in stored and field in _NULLABLE:
            values.pop(field, None)
    for field, info in Config.model_fields.items():
        if info.is_required() and field not in values:
            raise ModelError(f"{path} lacks {keys[field]}. Add it, or replace the file.")
    if "rope_parameters" in keys:
        keys["rope_parameters"], values["rope_parameters"] = gather_rope(stored, values["context"])
    try:
        return family, Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    where = ".".join(keys.get(str(part), str(part)) for part in problem["loc"])
    if problem["type"] == "value_error":  # one of our own checks, which gives its remedy
        subject = f"{where} in {path}" if where else path
        raise ModelError(f"{subject} {problem['ctx']['error']}")
    raise ModelError(
        f"{where} is {problem['input']!r} in {path}, which is invalid or unsupported. "
        f"{problem['msg']}."
    )


def _refuse_unsupported(stored: dict[str, Any], path: str) -> None:
    """Refuse keys that change the model in transformers, in any family, and that we lack."""
    if stored.get("quantization_config"):
        raise ModelError(
            f"{path} describes a quantized checkpoint (quantization_config). Give the original "
            "fp32, fp16 or bf16 weights; Headstart quantizes them as it loads."
        )
    if stored.get("is_causal") not in (None, True):
        raise ModelError(
            f"{path} turns is_causal off, so attention looks both ways, as in an encoder. "
            "Use a causal language model."
        )
    if stored.get("per_layer_config"):
        raise ModelError(
            f"{path} has per_layer_config, which is not supported. "
            "Use a model whose layers are all alike."
        )
    if stored.get("configuration_files"):
        raise ModelError(
            f"{path} has configuration_files, which is not supported. "
            f"Copy the newest of those files over {files.CONFIG}, without that key."
        )
