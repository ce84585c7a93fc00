"""Paged attention. Its loop runs as far as the rows see, so lengths need no buckets."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from headstart.backends.base import PAGE_TOKENS
from headstart.backends.xla.buckets import BLOCK_PAGES, Inputs

_BLOCK = BLOCK_PAGES * PAGE_TOKENS

# The precision matters to fp32 alone, which a TPU would otherwise multiply in bf16.
product = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


@partial(
    jax.jit, static_argnames=("size", "scale", "window")
)  # so that it is traced once, for all layers
def attend(
    store: Array,
    qkv: Array,
    cos_sin: Array | None,
    inputs: Inputs,
    *,
    size: int,
    scale: float,
    window: int | None,
) -> tuple[Array, Array]:
    """`store` is [page, token, the K heads and then the V heads]. Returns it too."""
    kv_heads = store.shape[2] // (2 * size)
    heads = qkv.reshape(len(qkv), -1, size)
    rotated, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if cos_sin is not None:
        cos, sin = jnp.split(cos_sin[:, None], 2, axis=-1)
        one, other, rest = jnp.split(rotated, [cos.shape[-1], cos_sin.shape[-1]], axis=-1)
        rotated = jnp.dstack([one * cos - other * sin, other * cos + one * sin, rest]).astype(
            qkv.dtype
        )
    stored = jnp.hstack([rotated[:, -kv_heads:], values]).reshape(len(qkv), -1)
    store = store.at[inputs.slots // PAGE_TOKENS, inputs.slots % PAGE_TOKENS].set(stored)

    sequences = len(inputs.tables)
    positions = inputs.positions.reshape(sequences, -1)
    queries = rotated[:, :-kv_heads].reshape(*positions.shape, kv_heads, -1, size)
    newest = positions.max(axis=1, keepdims=True)

    def absorb(block: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, mixed = running
        pages = jax.lax.dynamic_slice_in_dim(
            inputs.tables, block * BLOCK_PAGES, BLOCK_PAGES, axis=1
        )
        keys, values = jnp.split(store[pages].reshape(sequences, _BLOCK, -1, size), 2, axis=2)
        tokens = block * _BLOCK + jnp.arange(_BLOCK)
        ages = positions[:, None, :, None, None] - tokens
        seen = (ages >= 0) & (ages < window) if window else ages >= 0
        scores = jnp.where(seen, product("sqkgd,snkd->skqgn", queries, keys) * scale, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        # A slot that is not written yet may hold another request's NaN.
        values = jnp.where((tokens <= newest)[..., None, None], values, 0)
        added = product("skqgn,snkd->skqgd", weights.astype(values.dtype), values)
        return new_top, total * fade + weights.sum(axis=-1, keepdims=True), mixed * fade + added

    nothing = jnp.zeros(queries.swapaxes(1, 2).shape, jnp.float32)
    first = jnp.maximum(0, positions.min() + 1 - window) // _BLOCK if window else 0
    start = nothing[..., :1] - 1e30, nothing[..., :1], nothing
    _, total, mixed = jax.lax.fori_loop(first, newest.max() // _BLOCK + 1, absorb, start)
    return store, (mixed / total).swapaxes(1, 2).reshape(len(qkv), -1).astype(qkv.dtype)
