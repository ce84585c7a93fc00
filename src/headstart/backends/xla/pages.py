"""The KV cache: an array for each layer, which every program updates in place."""

import threading
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from headstart.backends.base import PAGE_TOKENS, PageBytes
from headstart.backends.xla.mesh import REPLICATED, SHARDED, Mesh
from headstart.model.config import Config

KVCaches = list[Array]


class Pages:
    """Owns the KV arrays. A program that writes them donates them, so `kv_caches` is replaced."""

    def __init__(self, mesh: Mesh, config: Config, count: int, dtype: Any) -> None:
        """`config` is that of one rank's shard."""
        # The heads are not an axis of their own, which a TPU would pad to whole tiles.
        page = PAGE_TOKENS, 2 * config.kv_heads * config.head_size

        def allocate() -> KVCaches:
            return [jnp.zeros((count, *page), dtype) for _ in range(config.layers)]

        self.kv_caches: KVCaches = mesh.compile(allocate, (), SHARDED)()
        self._shape, self._dtype = (len(mesh.devices) * config.layers, *page), dtype
        self._replacing = threading.Lock()
        number, content = np.int32(0), np.zeros(self._shape, dtype)
        self._read = mesh.compile(_read, (SHARDED, REPLICATED), SHARDED, self.kv_caches, number)
        self._write = mesh.compile(
            _write,
            (SHARDED, REPLICATED, SHARDED),
            SHARDED,
            self.kv_caches,
            number,
            content,
            in_place=True,
        )

    def copy(self, source: int, target: int) -> None:
        self.kv_caches = self._write(
            self.kv_caches, np.int32(target), self._read(self.kv_caches, np.int32(source))
        )

    def read(self, page: int) -> PageBytes:
        return np.array(self._read(self.kv_caches, np.int32(page))).ravel().view(np.uint8)

    def write(self, page: int, content: PageBytes) -> None:
        values = np.array(content).view(self._dtype).reshape(self._shape)
        with self._replacing:
            self.kv_caches = self._write(self.kv_caches, np.int32(page), values)


def _read(kv_caches: KVCaches, page: Array) -> Array:
    return jnp.stack([kv_cache[page] for kv_cache in kv_caches])


def _write(kv_caches: KVCaches, page: Array, content: Array) -> KVCaches:
    return [
        kv_cache.at[page].set(layer) for kv_cache, layer in zip(kv_caches, content, strict=True)
    ]
