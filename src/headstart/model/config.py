"""A model's sizes, read from config.json under its family's names."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError
from headstart.model.families import FAMILIES, Family
from headstart.model.rope import Rope

ActivationName = Literal["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"]


class Config(BaseModel):
    model_type: str
    vocab_size: PositiveInt
    width: PositiveInt
    embedding_width: PositiveInt = Field(default_factory=lambda given: given["width"])
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt = Field(default_factory=lambda given: given["heads"])
    head_size: PositiveInt = Field(default_factory=lambda given: given["width"] // given["heads"])
    rotary_size: PositiveInt = Field(default_factory=lambda given: given["head_size"])
    mlp_width: PositiveInt = Field(default_factory=lambda given: 4 * given["width"])
    context: PositiveInt
    norm_epsilon: PositiveFloat
    norm_first: bool = True  # or else each norm follows its residual sum
    no_final_norm: bool = False
    activation: ActivationName
    tie_word_embeddings: bool
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    rope_parameters: Rope | None = None
    sliding_window: PositiveInt | None = None
    max_window_layers: int = 0  # so many of the first layers have no window
    layer_types: list[str] | None = None  # or else, it is said for each

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} K/V heads do not divide {self.heads} heads")
        if self.rope_parameters and self.rotary_size not in range(0, self.head_size + 1, 2):
            raise ValueError(
                f"a head of {self.head_size} cannot rotate {self.rotary_size} dimensions in pairs"
            )
        return self

    def window(self, layer: int) -> int | None:
        """How many keys a query sees, its own included, if not all."""
        if self.layer_types and layer < len(self.layer_types):
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if layer >= self.max_window_layers else None

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


def read_config(found: Files) -> tuple[Family, Config]:
    path, stored = found.where(files.CONFIG), found.json(files.CONFIG)
    family = FAMILIES.get(str(stored.get("model_type")))
    if family is None:
        raise ModelError(
            f"The architecture {stored.get('model_type')!r} (model_type in {path}) is not "
            f"supported. Use a model of one of these types: {', '.join(FAMILIES)}."
        )
    if stored.get("quantization_config"):
        raise ModelError(
            f"{path} describes a quantized checkpoint. Give the original fp32, fp16 or bf16 "
            "weights; Headstart quantizes them as it loads."
        )

    keys = {field: family.config_keys.get(field, field) for field in Config.model_fields}
    values = dict(family.config_defaults)
    values |= {field: stored[key] for field, key in keys.items() if stored.get(key) is not None}
    values["rope_parameters"] = _rope_parameters(stored) if family.rotary else None
    values["sliding_window"] = _sliding_window(stored, family)
    for field, info in Config.model_fields.items():
        if info.is_required() and field not in values:
            raise ModelError(f"{path} lacks {keys[field]}. Add it, or replace the file.")
    try:
        return family, Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(keys.get(str(part), str(part)) for part in problem["loc"])
        subject = f"{where} is {problem['input']!r}. " if where else ""
        raise ModelError(f"{path} is invalid or unsupported: {subject}{problem['msg']}.") from None


def _rope_parameters(stored: dict[str, Any]) -> object:
    """Before transformers 5, these were spread over rope_theta and rope_scaling."""
    parameters = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if isinstance(parameters, dict) and stored.get("rope_theta") is not None:
        return {"rope_theta": stored["rope_theta"]} | parameters
    return parameters


def _sliding_window(stored: dict[str, Any], family: Family) -> object:
    asked = family.sliding_window == "if asked" and stored.get("use_sliding_window")
    # Unlike the other keys, this one means something else when it is null than when it is absent.
    return (
        stored.get("sliding_window", 4096) if asked or family.sliding_window == "always" else None
    )
