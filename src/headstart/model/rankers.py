"""The sparse methods in plain numpy: the reference for the kernels, and models for new methods."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]

# Gets the queries [group, head size] and keys [tokens, head size] of a layer and K/V head, both
# after RoPE and such that their products are the logits. Gives each token's importance.
Ranker = Callable[[Floats, Floats, int, int], ArrayLike]


def top_k(queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    """A group's heads share one choice, by the sum of their probabilities."""
    logits = queries @ keys.T
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray((weights / weights.sum(axis=1, keepdims=True)).sum(axis=0))


def loki(bases: Floats, queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    basis = bases[layer, kv_head]
    return top_k(queries @ basis, keys @ basis, layer, kv_head)


def sparq(dimensions: int, queries: Floats, keys: Floats, layer: int, kv_head: int) -> Floats:
    sizes = np.abs(queries)
    largest = np.argsort(-sizes.sum(axis=0), kind="stable")[:dimensions]
    sharpening = np.sqrt(sizes.sum(axis=1) / (sizes[:, largest].sum(axis=1) + 1e-30))
    return top_k(queries[:, largest] * sharpening[:, None], keys[:, largest], layer, kv_head)
