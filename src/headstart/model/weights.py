"""A model's weights, in the decoder's roles."""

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
    centered: bool


def norm_runs(norms: Sequence[Norm]) -> Iterator[tuple[Norm, int, slice]]:
    """Of norms side by side: each distinct one, how often it repeats, and the columns of those."""
    column = 0
    for _, run in groupby(norms, id):
        same = list(run)
        yield same[0], len(same), slice(column, column := column + len(same) * len(same[0].gain))


@dataclass(frozen=True, kw_only=True)
class Linear:
    """Its parts' outputs side by side or, if `gated`, activation(first part) * second part."""

    name: str  # under which an artifact holds it
    inputs: int
    outputs: int
    gated: bool
    parts: Sequence[StoredTensor] | PackedMatrix  # each [outputs, inputs]
    bias: Vector | None  # of all the parts
    sensitive: bool = False  # needs more than 8 bits
    partial: bool = False  # gives one rank's term of a sum over all the ranks

    @property
    def tensors(self) -> Sequence[StoredTensor]:
        assert not isinstance(self.parts, PackedMatrix), "only the whole cpu backend takes those"
        return self.parts

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * (2 if self.gated else 1)


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: Sequence[Norm]  # for each head of queries, then of keys; or none
    lossy_kv_dtypes: frozenset[str]  # those in which its keys would lose too much
    attention_out: Linear
    mlp_norm: Norm | None  # None: the MLP works beside attention, on the same input
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True, kw_only=True)
class Model:
    config: Config
    embed_tokens: StoredTensor
    project_in: Linear | None
    embed_positions: StoredTensor | None
    layers: Sequence[Layer]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear
    unpacked: Mapping[str, StoredTensor]  # all that is not a matrix, as the checkpoint names it
    first_kv_head: int = 0  # of the whole model, if this is one rank's share

    @property
    def linears(self) -> list[Linear]:
        """In the order that a step reads them."""
        inner = [m for x in self.layers for m in (x.qkv, x.attention_out, x.mlp_in, x.mlp_out)]
        return [m for m in (self.project_in, *inner, self.project_out, self.head) if m]

    @property
    def tables(self) -> list[StoredTensor]:
        return [table for table in (self.embed_tokens, self.embed_positions) if table]

    @property
    def matrix_size(self) -> int:
        """How many weights all the matrices hold."""
        return sum(linear.size for linear in self.linears)
