"""The decoder's ops, run eagerly on torch tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from headstart.backends.base import BackendConfig
from headstart.backends.torch.attention import Attention
from headstart.backends.torch.clock import Clock
from headstart.backends.torch.steps import Step
from headstart.backends.torch.weights import Weights
from headstart.checkpoint.tensors import StoredTensor
from headstart.model import decoder
from headstart.model.calibration import KeyStatistics
from headstart.model.decoder import Activation
from headstart.model.weights import Linear, Model, Norm, norm_runs

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class TensorOps:
    """Implements Ops. Non-output rows are never dropped, so shapes are fixed, as graphs need."""

    def __init__(
        self,
        model: Model,
        backend_config: BackendConfig,
        weights: Weights,
        attention: Attention,
        clock: Clock,
        keys: KeyStatistics | None,
    ) -> None:
        self._model, self._backend_config, self._weights = model, backend_config, weights
        self._attention, self._clock, self._keys = attention, clock, keys
        self._frequencies: Tensor | None = None

    def forward(self, step: Step) -> Tensor:
        self._step = step
        decoder.forward(self._model, self)
        return self._hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden, self._model.head, norm=self._head_norm)

    def embed(
        self, table: StoredTensor, *, by_position: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        indices = self._step.positions if by_position else self._step.tokens
        rows = functional.embedding(indices, self._weights.tables[table.name])
        return rows if residual is None else rows + residual

    def cos_sin(self, frequencies: NDArray[np.float32]) -> Tensor:
        if self._frequencies is None:
            self._frequencies = torch.tensor(frequencies, device=self._step.positions.device)
        angles = self._step.positions[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def linear(
        self,
        x: Tensor,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        x = self._normalize(x, norm) if norm else x
        matrix, bias = self._weights.matrices[weights.name], self._weights.vector(weights.bias)
        out = functional.linear(x, matrix, bias)
        if weights.gated:
            gate, out = out.chunk(2, dim=1)
            out = _ACTIVATIONS[activation](gate).mul_(out)
        elif activation != "none":
            out = _ACTIVATIONS[activation](out)
        if weights.partial:
            assert self._backend_config.all_reduce
            self._backend_config.all_reduce(out)
        return out if residual is None else out.add_(residual)

    def norm(self, x: Tensor, norms: Sequence[Norm]) -> Tensor:
        parts = []
        for norm, count, span in norm_runs(norms):
            parts.append(self._normalize(x[:, span].unflatten(1, (count, -1)), norm).flatten(1))
        return torch.cat([*parts, x[:, span.stop :]], dim=1)

    def attend(
        self,
        qkv: Tensor,
        layer: int,
        cos_sin: Tensor | None,
        *,
        scale: float,
        window: int | None,
        outputs_only: bool,
    ) -> Tensor:
        if self._keys:
            observed = (each.float().cpu().numpy() for each in (qkv, cos_sin) if each is not None)
            self._keys.observe(layer, *observed)
        self._clock.lap("other ops")
        return self._attention(self._step, qkv, cos_sin, layer, scale, window)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x

    def head(self, x: Tensor, weights: Linear, norm: Norm | None) -> None:
        self._hidden, self._head_norm = x, norm

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        gain, bias = self._weights.vector(norm.gain), self._weights.vector(norm.bias)
        if norm.centered:
            return functional.layer_norm(x, norm.gain.shape, gain, bias, norm.epsilon)
        out = functional.rms_norm(x, norm.gain.shape, gain, norm.epsilon)
        return out if bias is None else out + bias
