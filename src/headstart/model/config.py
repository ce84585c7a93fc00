"""A model's sizes, read from config.json under its family's names."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from headstart.checkpoint import files
from headstart.errors import ModelError
from headstart.model.families import FAMILIES, Family
from headstart.model.rope import Rope

ActivationName = Literal["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]


class Config(BaseModel):
    vocab_size: PositiveInt
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt = Field(default_factory=lambda given: given["heads"])
    head_size: PositiveInt = Field(default_factory=lambda given: given["width"] // given["heads"])
    mlp_width: PositiveInt = Field(default_factory=lambda given: 4 * given["width"])
    context: PositiveInt
    norm_epsilon: PositiveFloat
    activation: ActivationName
    tie_word_embeddings: bool
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    rope_parameters: Rope | None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} K/V heads do not divide {self.heads} heads")
        if self.rope_parameters and self.head_size % 2:
            raise ValueError(f"a rotary head needs an even size, not {self.head_size}")
        return self

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


def read_config(folder: Path) -> tuple[Family, Config]:
    path = folder / files.CONFIG
    stored = files.read_json(path)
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
