"""Sparse attention's ranking methods in numpy: the kernels' reference, and examples to copy."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]

# (queries [group, head size], keys [tokens, head size], layer, KV head) -> each token's importance.
# Queries and keys come after RoPE, and are scaled so that their products are the attention logits.
Ranker = Callable[[Floats, Floats, int, int], ArrayLike]


def top_k(queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    """Rank by attention probability, summed over the group, since its heads share one choice."""
    logits = queries @ keys.T
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray((weights / weights.sum(axis=1, keepdims=True)).sum(axis=0))


def loki(bases: Floats, queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    """Rank in the keys' leading principal components."""
    basis = bases[layer, kv_head]
    return top_k(queries @ basis, keys @ basis, layer, kv_head)


def sparq(dimensions: int, queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    """Rank in the dimensions where the queries are largest."""
    sizes = np.abs(queries)
    largest = np.argsort(-sizes.sum(axis=0), kind="stable")[:dimensions]
    sharpening = np.sqrt(sizes.sum(axis=1) / (sizes[:, largest].sum(axis=1) + 1e-30))
    return top_k(queries[:, largest] * sharpening[:, None], keys[:, largest], layer, kv_head)
