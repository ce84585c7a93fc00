"""RoPE: its parameters in config.json, and the frequencies that they give."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveFloat, model_validator


def gather_rope(stored: dict[str, Any], context: object) -> tuple[str, object]:
    """The key of config.json that describes RoPE, and its parameters.

    Before transformers 5, they were spread over rope_scaling and several top-level keys.
    """
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    inner = stored.get(key) or {}
    if not isinstance(inner, dict):
        return key, inner

    def outer(*names: str) -> dict[str, object]:
        return {name: stored[name] for name in names if stored.get(name) is not None}

    parameters = {"rope_type": inner.get("type", "default")}
    parameters |= outer("rope_theta", "partial_rotary_factor") | inner
    if parameters["rope_type"] == "llama3":  # only here does the top-level key win
        original = "original_max_position_embeddings"
        parameters = {original: context} | parameters | outer(original)
    return key, parameters


class Rope(BaseModel, allow_inf_nan=False):
    """A checkpoint's `rope_parameters`. Like Config's, these fields are in the numerics id."""

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveFloat = 8192

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if any(isinstance(value, dict) for value in given.values()):
            raise ValueError("differs by layer type, which is not supported. Use another model.")
        kind = given.get("rope_type", "default")
        if kind in ("yarn", "dynamic"):  # often added to a model that also runs without scaling
            raise ValueError(
                f"is not supported: rope_type is {kind!r}. If the model was not trained with it, "
                "set the type to 'default', and run within the model's original context."
            )
        if kind in ("linear", "llama3"):
            if "factor" not in given:
                raise ValueError(f"lacks the factor of {kind} scaling. Add it.")
            # Without scaling, transformers rotates whole heads whatever this says.
            if given.get("partial_rotary_factor", 1) != 1:
                raise ValueError(
                    f"has {kind} scaling, which does not work with partial_rotary_factor. "
                    "Remove one of them."
                )
        return given

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("is invalid. Set low_freq_factor below high_freq_factor.")
        return self

    def frequencies(self, rotary_size: int) -> NDArray[np.float32]:
        """`inv_freq`: the angle per position, in radians, for each pair of rotary dimensions."""
        # Rounded to float32 where transformers rounds: at position 3,000 the last bit of a
        # frequency is 1e-4 of a radian.
        exponents = np.arange(0, rotary_size, 2, dtype=np.float32) / np.float32(rotary_size)
        periods = (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        plain: NDArray[np.float32] = np.reciprocal(periods)
        if self.rope_type == "default":
            return plain
        unscaled: NDArray[np.float32] = np.zeros_like(plain)
        if self.rope_type == "llama3":  # short wavelengths are kept, and only long ones stretched
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            band = self.high_freq_factor - self.low_freq_factor
            unscaled = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return np.asarray(unscaled * plain + (1 - unscaled) * plain / self.factor, np.float32)
