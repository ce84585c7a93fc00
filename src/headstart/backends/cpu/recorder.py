"""Records the decoder as a native plan, packing each matrix on the way."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headstart import _native
from headstart.checkpoint.tensors import StoredTensor
from headstart.errors import ModelError
from headstart.model.decoder import Activation
from headstart.model.weights import Linear, Norm
from headstart.settings import Dtype


class Buffer:
    """A native buffer's number, which is free for later ops once the decoder drops this handle."""

    def __init__(self, in_use: set[int]) -> None:
        self.number = min(set(range(len(in_use) + 1)) - in_use)
        self._in_use = in_use
        in_use.add(self.number)

    def __del__(self) -> None:
        self._in_use.remove(self.number)


class Recorder:
    """Implements the decoder's Ops. `on_packed` hears how many weights have just been packed."""

    def __init__(self, plan: _native.Plan, dtype: Dtype, on_packed: Callable[[int], None]) -> None:
        self._plan, self._dtype, self._on_packed = plan, dtype, on_packed
        self._in_use: set[int] = set()

    def embed(self, tokens: StoredTensor, positions: StoredTensor | None) -> Buffer:
        out = Buffer(self._in_use)
        position_table = _tensor(positions.array, positions.dtype) if positions else None
        self._plan.add_embed(_tensor(tokens.array, tokens.dtype), position_table, out.number)
        return out

    def turns(self, frequencies: NDArray[np.float32]) -> Buffer:
        out = Buffer(self._in_use)
        self._plan.add_turns(frequencies.tolist(), out.number)
        return out

    def linear(
        self,
        x: Buffer,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Buffer | None = None,
    ) -> Buffer:
        out = Buffer(self._in_use)
        self._plan.add_linear(
            self._pack(weights),
            x.number,
            _norm(norm) if norm else None,
            _native.Activation[activation],
            residual.number if residual else None,
            out.number,
        )
        return out

    def attend(
        self, qkv: Buffer, layer: int, turns: Buffer | None, scale: float, outputs_only: bool
    ) -> Buffer:
        out = Buffer(self._in_use)
        turns_number = turns.number if turns else None
        self._plan.add_attend(layer, qkv.number, turns_number, scale, outputs_only, out.number)
        return out

    def keep_outputs(self, x: Buffer) -> Buffer:
        out = Buffer(self._in_use)
        self._plan.add_keep_outputs(x.number, out.number)
        return out

    def head(self, x: Buffer, weights: Linear, norm: Norm) -> None:
        self._plan.set_head(self._pack(weights), x.number, _norm(norm))

    def _pack(self, weights: Linear) -> _native.Matrix:
        dtype = "fp16" if weights.sensitive and self._dtype != "fp32" else self._dtype
        matrix = self._plan.new_matrix(
            _native.Dtype[dtype], weights.inputs, weights.outputs, weights.gated
        )
        part_start = 0
        for part in weights.parts:
            bias = _floats(part.bias)
            for first, slab in part.weight.slabs():
                rows = _tensor(slab, part.weight.dtype)
                if not matrix.pack(part_start + first, rows, bias[first : first + len(slab)]):
                    raise ModelError(
                        f"The tensor {part.weight.name} holds NaN or infinity. "
                        "Download or export the checkpoint again."
                    )
                self._on_packed(slab.size)
            part_start += len(part.weight.array)
        return matrix


def _tensor(array: NDArray[Any], dtype: str) -> _native.Tensor:
    return _native.Tensor(array.view(np.uint8), _native.Dtype[dtype])


def _floats(vector: StoredTensor | None) -> list[float]:
    return vector.to_float32().tolist() if vector else []


def _norm(norm: Norm) -> _native.Norm:
    return _native.Norm(_floats(norm.gain), _floats(norm.bias), norm.epsilon, norm.centered)
