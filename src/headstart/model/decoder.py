"""The forward pass of every family, written once over a few fused ops.

A backend implements `Ops`. `torch` runs them eagerly, `xla` traces them, and `cpu` records them
once as a native plan.
"""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from headstart.checkpoint.tensors import StoredTensor
from headstart.model.config import Config
from headstart.model.weights import Layer, Linear, Model, Norm

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]
ACTIVATIONS: dict[str, Activation] = {  # by transformers' name
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",  # only encoders have it, so only the cpu backend does
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
Rows = TypeVar("Rows")  # a backend's handle on activations: a row for each token of a batch


class DenseOps(Protocol[Rows]):
    """The ops that treat each token by itself. The backend holds the batch."""

    def embed(
        self, table: StoredTensor, *, by_position: bool = False, residual: Rows | None = None
    ) -> Rows:
        """The table's row for each token or for its position, plus `residual`."""

    def linear(
        self,
        x: Rows,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """activation(weights(norm(x))) + residual. Partial products are summed over the ranks."""

    def norm(self, x: Rows, norms: Sequence[Norm]) -> Rows:
        """Apply each norm to the next columns, as many as it is wide. The rest pass unchanged."""

    def select_outputs(self, x: Rows) -> Rows:
        """The batch's output rows of `x`. A backend with fixed shapes may keep them all."""


class Ops(DenseOps[Rows], Protocol[Rows]):
    """The ops that a backend provides for a decoder. The backend holds the KV cache."""

    def cos_sin(self, frequencies: NDArray[np.float32]) -> Rows:
        """The cosines, then the sines, of each token's position times `frequencies`."""

    def attend(
        self,
        qkv: Rows,
        layer: int,
        cos_sin: Rows | None,
        *,
        scale: float,
        window: int | None,
        outputs_only: bool,
    ) -> Rows:
        """Apply RoPE, write every token's K and V to its slot, then attend causally.

        With `outputs_only`, the result is as if it had passed `select_outputs`.
        """

    def head(self, x: Rows, weights: Linear, norm: Norm | None) -> None:
        """Record the hidden states, and the norm and matrix that `compute_logits` applies."""


def forward(model: Model, ops: Ops[Rows]) -> None:
    """Run the model from token ids to the hidden states that the head takes."""
    config, rope = model.config, model.config.rope_parameters
    x = ops.embed(model.embed_tokens)
    if model.project_in:
        x = ops.linear(x, model.project_in)
    if model.embed_positions:
        x = ops.embed(model.embed_positions, by_position=True, residual=x)
    cos_sin = ops.cos_sin(rope.frequencies(config.rotary_size)) if rope else None
    for index, layer in enumerate(model.layers):
        x = _layer(ops, config, index, layer, x, cos_sin)
    if model.project_out:
        ops.head(ops.linear(x, model.project_out, norm=model.final_norm), model.head, None)
    else:
        ops.head(x, model.head, model.final_norm)


def _layer(
    ops: Ops[Rows], config: Config, index: int, layer: Layer, x: Rows, cos_sin: Rows | None
) -> Rows:
    def before(norm: Norm) -> Norm | None:
        return norm if config.norm_first else None

    def after(norm: Norm, rows: Rows) -> Rows:
        return rows if config.norm_first else ops.norm(rows, [norm])

    qkv = ops.linear(x, layer.qkv, norm=before(layer.attention_norm))
    if layer.head_norms:
        qkv = ops.norm(qkv, layer.head_norms)
    # Once the last layer has stored its KV, only the rows whose logits are wanted matter.
    last = index == config.layers - 1
    scale, window = config.attention_scale(index), config.window(index)
    attended = ops.attend(qkv, index, cos_sin, scale=scale, window=window, outputs_only=last)
    if last:
        x = ops.select_outputs(x)
    residual = after(layer.attention_norm, ops.linear(attended, layer.attention_out, residual=x))

    x, norm = (residual, layer.mlp_norm) if layer.mlp_norm else (x, layer.attention_norm)
    activation = ACTIVATIONS[config.activation]
    inner = ops.linear(x, layer.mlp_in, norm=before(norm), activation=activation)
    return after(norm, ops.linear(inner, layer.mlp_out, residual=residual))
