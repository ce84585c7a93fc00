"""The frequencies of rotary position embeddings."""

import math
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, model_validator


class Rope(BaseModel):
    """Named as in a checkpoint's `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveFloat = 8192

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        return self

    def frequencies(self, rotary_size: int) -> NDArray[np.float32]:
        """Radians for each position, for each pair of the dimensions that rotate."""
        # Rounded to float32 where transformers rounds: at position 3,000 the last bit of a
        # frequency is 1e-4 of a radian.
        exponents = np.arange(0, rotary_size, 2, dtype=np.float32) / np.float32(rotary_size)
        periods = (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        plain: NDArray[np.float32] = np.reciprocal(periods)
        if self.rope_type == "default":
            return plain
        kept_share: NDArray[np.float32] = np.zeros_like(plain)
        if self.rope_type == "llama3":  # short wavelengths are kept, and only long ones stretched
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            band = self.high_freq_factor - self.low_freq_factor
            kept_share = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return np.asarray(kept_share * plain + (1 - kept_share) * plain / self.factor, np.float32)
