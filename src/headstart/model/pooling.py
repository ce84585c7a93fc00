"""Turns a text's hidden states into one vector: an embedding, or a cross-encoder's logit.

It works in fp32 on one text at a time, so the result cannot depend on the rest of the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from headstart.model.weights import Vector

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["Identity", "Tanh", "ReLU", "Sigmoid"]  # classes of torch.nn


def sigmoid(x: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -x))


_ACTIVATIONS: Mapping[DenseActivation, Callable[[Vector], Vector]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
}


class Dense(NamedTuple):
    weight: Vector  # [outputs, inputs]
    bias: Vector
    activation: DenseActivation

    def __call__(self, x: Vector) -> Vector:
        # Not `@`: BLAS would wake threads of its own, which spin on the kernels' cores.
        return _ACTIVATIONS[self.activation](np.einsum("ij,j->i", self.weight, x) + self.bias)


@dataclass(frozen=True)
class Pooling:
    """sentence-transformers' Pooling module, and the Dense modules after it."""

    modes: Sequence[Mode]  # their results are concatenated
    include_prompt: bool = True
    dense: Sequence[Dense] = ()

    @property
    def needs_first_only(self) -> bool:
        return list(self.modes) == ["cls"] and self.include_prompt

    def width(self, hidden_width: int) -> int:
        return len(self.dense[-1].bias) if self.dense else len(self.modes) * hidden_width

    def __call__(self, hidden: Vector, num_prompt_tokens: int = 0) -> Vector:
        """`hidden` has a row for each token, or only the row that the one mode needs."""
        first = 0 if self.include_prompt else min(num_prompt_tokens, len(hidden) - 1)
        vector: Vector = np.concatenate([_pool(mode, hidden[first:], first) for mode in self.modes])
        for layer in self.dense:
            vector = layer(vector)
        return vector


def _pool(mode: Mode, rows: Vector, first: int) -> Vector:
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(0)
        case "mean":
            pooled = rows.sum(0) / len(rows)
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(0) / len(rows) ** 0.5
        case "weightedmean":
            weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
            pooled = (rows * weights[:, None]).sum(0) / weights.sum()
    return np.asarray(pooled)
