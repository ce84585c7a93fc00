"""Quantizes matrices and packs them into the panels that the kernels read (see csrc/kernels.h)."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headstart import _native
from headstart.backends.base import not_finite
from headstart.checkpoint.base import PackedMatrix
from headstart.checkpoint.tensors import StoredTensor
from headstart.model.weights import Linear
from headstart.progress import progress


class Weights(Protocol):
    """A decoder or an encoder."""

    @property
    def linears(self) -> list[Linear]: ...


def packed_dtype(linear: Linear, dtype: str) -> str:
    if isinstance(linear.parts, PackedMatrix):
        return linear.parts.dtype
    return "fp16" if linear.sensitive and dtype != "fp32" else dtype


def layout_of(linear: Linear, dtype: str) -> _native.MatrixLayout:
    stored = _native.Dtype[packed_dtype(linear, dtype)]
    return _native.MatrixLayout(stored, linear.inputs, linear.outputs, linear.gated)


def packed_bytes(model: Weights, dtype: str) -> int:
    return sum(layout_of(linear, dtype).bytes for linear in model.linears)


def pack_together(runtime: _native.Runtime, model: Weights, dtype: str) -> dict[str, PackedMatrix]:
    """Pack every matrix into one allocation, so that small matrices share huge pages."""
    rest = _native.allocate(packed_bytes(model, dtype))

    def take(size: int) -> NDArray[np.uint8]:
        nonlocal rest
        taken, rest = rest[:size], rest[size:]
        return taken

    return dict(pack_each(runtime, model, dtype, take))


def pack_each(
    runtime: _native.Runtime,
    model: Weights,
    dtype: str,
    allocate: Callable[[int], NDArray[np.uint8]] = _native.allocate,
) -> Iterator[tuple[str, PackedMatrix]]:
    """Pack one matrix at a time. An artifact's are already packed, and are not copied."""
    with progress("Packing weights", sum(linear.size for linear in model.linears)) as advance:
        for linear in model.linears:
            if isinstance(linear.parts, PackedMatrix):
                yield linear.name, linear.parts
                continue
            layout, first = layout_of(linear, dtype), 0
            memory = allocate(layout.bytes)
            for part in linear.parts:
                for slab in part.slabs():
                    if not _native.pack(
                        runtime, layout, memory, first, as_tensor(slab, part.dtype)
                    ):
                        raise not_finite(part.name)
                    first += len(slab)
                    advance(slab.size)
            sizes = linear.inputs, linear.outputs, linear.gated
            yield linear.name, PackedMatrix(packed_dtype(linear, dtype), *sizes, memory)


def own_copy(table: StoredTensor) -> NDArray[np.uint8]:
    """Copy an embedding table out of its file, so that the checkpoint may be overwritten."""
    memory, done = _native.allocate(table.bytes), 0
    for slab in table.slabs():
        memory[done : done + slab.nbytes] = slab.view(np.uint8).ravel()
        done += slab.nbytes
    return memory.reshape(table.shape[0], -1)


def as_tensor(array: NDArray[Any], dtype: str) -> _native.Tensor:
    return _native.Tensor(array.view(np.uint8), _native.Dtype[dtype])
