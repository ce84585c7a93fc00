"""The decoder, written once over a few fused ops. A backend compiles it by implementing them."""

from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from headstart.checkpoint.tensors import StoredTensor
from headstart.model.weights import Linear, Model, Norm

Activation = Literal["none", "silu", "gelu_tanh"]
Rows = TypeVar("Rows")  # a backend's handle on activations: a row for each token of a batch


class Ops(Protocol[Rows]):
    def embed(self, tokens: StoredTensor, positions: StoredTensor | None) -> Rows:
        """Each token's row of the first table, plus its position's row of the second."""

    def turns(self, frequencies: NDArray[np.float32]) -> Rows:
        """The cosines, then the sines, of each token's position times `frequencies`."""

    def linear(
        self,
        x: Rows,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """activation(weights(norm(x))) + residual."""

    def attend(
        self, qkv: Rows, layer: int, turns: Rows | None, scale: float, outputs_only: bool
    ) -> Rows:
        """Rotate, write every token's K and V to its slot, then attend causally.

        With `outputs_only`, the result holds only the batch's output rows.
        """

    def keep_outputs(self, x: Rows) -> Rows:
        """The batch's output rows of `x`."""

    def head(self, x: Rows, weights: Linear, norm: Norm) -> None:
        """Name the hidden states that a step leaves, and how they become logits."""


def decode(model: Model, ops: Ops[Rows]) -> None:
    config = model.config
    activation: Activation = "gelu_tanh" if config.activation.startswith("gelu") else "silu"
    rope = config.rope_parameters

    x = ops.embed(model.tokens, model.positions)
    turns = ops.turns(rope.frequencies(config.head_size)) if rope else None
    for index, layer in enumerate(model.layers):
        # Past the last layer's K and V, a row matters only if its logits are wanted.
        last = index == config.layers - 1
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        mixed = ops.attend(qkv, index, turns, config.attention_scale(index), outputs_only=last)
        x = ops.linear(mixed, layer.attention_out, residual=ops.keep_outputs(x) if last else x)
        inner = ops.linear(x, layer.mlp_in, norm=layer.mlp_norm, activation=activation)
        x = ops.linear(inner, layer.mlp_out, residual=x)
    ops.head(x, model.head, model.final_norm)
