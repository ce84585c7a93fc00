"""A model's weights, arranged as the decoder uses them. Matrices are read only on demand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from headstart.checkpoint.base import PackedMatrix
from headstart.checkpoint.tensors import StoredTensor
from headstart.model.config import Config

Vector = NDArray[np.float32]


@dataclass(frozen=True)
class Norm:
    gain: Vector
    bias: Vector | None
    epsilon: float
    centered: bool  # LayerNorm rather than RMSNorm


def norm_runs(norms: Sequence[Norm]) -> Iterator[tuple[Norm, int, slice]]:
    """Group consecutive uses of one norm. Yields the norm, its count, and the columns covered."""
    column = 0
    for _, run in groupby(norms, id):
        same = list(run)
        yield same[0], len(same), slice(column, column := column + len(same) * len(same[0].gain))


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A fused linear layer: its parts' outputs concatenated or, if `gated`, act(gate) * up."""

    name: str  # its key in an artifact, such as "3.qkv"
    inputs: int
    outputs: int
    gated: bool
    parts: Sequence[StoredTensor] | PackedMatrix  # each [outputs, inputs]
    bias: Vector | None  # the parts' biases, concatenated
    sensitive: bool = False  # needs more than 8 bits
    partial: bool = False  # row-parallel: the output needs an all-reduce

    @property
    def tensors(self) -> Sequence[StoredTensor]:
        assert not isinstance(self.parts, PackedMatrix), "only an unsharded cpu model is packed"
        return self.parts

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * (2 if self.gated else 1)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One transformer block: attention, then an MLP."""

    attention_norm: Norm
    qkv: Linear
    head_norms: Sequence[Norm]  # one for each query head, then each key head; or empty
    lossy_kv_dtypes: frozenset[str]  # too coarse for this layer's keys: see outliers.py
    attention_out: Linear
    mlp_norm: Norm | None  # None: the MLP runs in parallel with attention, on the same input
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True, kw_only=True)
class Model:
    """A whole model, or one rank's shard of it. families.py describes each role."""

    config: Config
    embed_tokens: StoredTensor
    project_in: Linear | None
    embed_positions: StoredTensor | None
    layers: Sequence[Layer]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear
    unpacked: Mapping[str, StoredTensor]  # embeddings, norms and biases, by checkpoint name
    first_kv_head: int = 0  # in a shard, the index of its first KV head in the whole model

    @property
    def linears(self) -> list[Linear]:
        """Every matrix, in the order of the forward pass."""
        inner = [m for x in self.layers for m in (x.qkv, x.attention_out, x.mlp_in, x.mlp_out)]
        return [m for m in (self.project_in, *inner, self.project_out, self.head) if m]

    @property
    def tables(self) -> list[StoredTensor]:
        """The embedding tables."""
        return [table for table in (self.embed_tokens, self.embed_positions) if table]

    @property
    def matrix_size(self) -> int:
        """The number of parameters in all the matrices."""
        return sum(linear.size for linear in self.linears)
