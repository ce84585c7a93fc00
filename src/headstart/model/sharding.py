"""Cuts a model into a share for each rank. A share is a smaller model, for the same decoder.

A rank has some of the heads, of the MLP's columns and of the vocabulary. The matrices that follow
attention and the MLP then give partial sums, which makes two all-reduces a layer.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from headstart.checkpoint.tensors import StoredTensor, zeros
from headstart.errors import SettingsError
from headstart.model.config import Config
from headstart.model.weights import Layer, Linear, Model


class Share(NamedTuple):
    heads: range
    kv_heads: range
    columns: range
    vocabulary: range


class _Run(NamedTuple):
    """Some of a matrix's rows or columns, and then so many zeros."""

    taken: range
    padding: int

    def scaled(self, factor: int = 1, offset: int = 0) -> "_Run":
        start, stop = self.taken.start * factor + offset, self.taken.stop * factor + offset
        return _Run(range(start, stop), self.padding * factor)

    @property
    def size(self) -> int:
        return len(self.taken) + self.padding


def shares(config: Config, ranks: int) -> list[Share]:
    """Ranks get whole groups of heads. With more ranks than that, several copy one K/V head."""
    most = min(config.heads, config.mlp_width, config.vocab_size)
    if ranks > most:
        raise SettingsError(
            f"tensor_parallel is {ranks}, but this model splits {most} ways at most, with a head "
            "for each. Choose at most that."
        )
    group = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        kv_heads = _cut(range(config.kv_heads), ranks)
        heads = [range(each.start * group, each.stop * group) for each in kv_heads]
    else:
        kv_heads, heads = [], []
        for kv_head, holders in enumerate(_cut(range(ranks), config.kv_heads)):
            kv_heads += [range(kv_head, kv_head + 1)] * len(holders)
            heads += _cut(range(kv_head * group, (kv_head + 1) * group), len(holders))
    columns, vocabulary = (_cut(range(n), ranks) for n in (config.mlp_width, config.vocab_size))
    return list(map(Share, heads, kv_heads, columns, vocabulary))


def shard(model: Model, rank: int, ranks: int, *, even: bool = False) -> Model:
    """With `even`, zeros bring every share to the same shape. Nothing is read until it is used."""
    if ranks == 1:
        return model
    config, every = model.config, shares(model.config, ranks)
    heads, kv_heads, columns, vocabulary = (
        _Run(spans[rank], max(map(len, spans)) - len(spans[rank]) if even else 0)
        for spans in zip(*every, strict=True)
    )
    size = config.head_size
    keys_at, values_at = config.heads * size, (config.heads + config.kv_heads) * size
    qkv = [heads.scaled(size), kv_heads.scaled(size, keys_at), kv_heads.scaled(size, values_at)]

    def cut_layer(layer: Layer) -> Layer:
        norms, gates = list(layer.head_norms), [columns.scaled(offset=config.mlp_width)]
        return replace(
            layer,
            qkv=_outputs(layer.qkv, qkv),
            head_norms=norms[:1] * heads.size + norms[-1:] * kv_heads.size,
            attention_out=_inputs(layer.attention_out, qkv[0], rank),
            mlp_in=_outputs(layer.mlp_in, [columns, *gates * layer.mlp_in.gated]),
            mlp_out=_inputs(layer.mlp_out, columns, rank),
        )

    sizes = {"heads": heads.size, "kv_heads": kv_heads.size, "mlp_width": columns.size}
    return replace(
        model,
        config=config.model_copy(update=sizes),
        layers=[cut_layer(layer) for layer in model.layers],
        head=_outputs(model.head, [vocabulary]),
        first_kv_head=kv_heads.taken.start,
    )


def _cut(whole: range, count: int) -> list[range]:
    ends = [-(-len(whole) * i // count) for i in range(count + 1)]
    return [whole[ends[i] : ends[i + 1]] for i in range(count)]


def _outputs(linear: Linear, runs: Sequence[_Run]) -> Linear:
    """No run crosses from one of the matrix's parts into the next."""
    starts = list(accumulate((part.shape[0] for part in linear.tensors), initial=0))
    parts: list[StoredTensor] = []
    for taken, padding in runs:
        index = max(i for i, start in enumerate(starts) if start <= taken.start)
        part, start = linear.tensors[index], starts[index]
        parts.append(part.reordered(np.arange(taken.start - start, taken.stop - start)))
        parts += [zeros(part.name, padding, linear.inputs)] * bool(padding)
    bias = linear.bias
    if bias is not None:
        bias = np.concatenate([np.pad(bias[taken], (0, padding)) for taken, padding in runs])
    outputs = runs[0].size if linear.gated else sum(run.size for run in runs)
    return replace(linear, outputs=outputs, parts=parts, bias=bias)


def _inputs(linear: Linear, run: _Run, rank: int) -> Linear:
    (part,), columns = linear.tensors, slice(run.taken.start, run.taken.stop)
    narrow = replace(
        part,
        shape=(linear.outputs, run.size),
        rows=lambda wanted: np.pad(part.rows(wanted)[:, columns], ((0, 0), (0, run.padding))),
    )
    bias = linear.bias if linear.bias is None or rank == 0 else np.zeros_like(linear.bias)
    return replace(linear, inputs=run.size, parts=[narrow], bias=bias, partial=True)
