"""Names everything that decides the bits of a page, so that stored pages serve only their like."""

import json
import platform
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

from headstart.backends.cpu.sizing import Sizing
from headstart.checkpoint.base import PackedMatrix
from headstart.model.weights import Model

# To be raised with any change to what the kernels compute, or to how a page is laid out.
_KERNELS_VERSION = 1


def numerics_id(model: Model, matrices: Mapping[str, PackedMatrix], sizing: Sizing) -> bytes:
    """Weights count by content: two fine-tunes in a container image agree in size and date."""
    contents = {name: tensor.slabs() for name, tensor in model.unpacked.items()}
    contents |= {name: iter([matrix.memory]) for name, matrix in matrices.items()}
    with ThreadPoolExecutor(sizing.threads) as pool:
        checksums = dict(zip(contents, pool.map(_checksum, contents.values()), strict=True))
    facts = {
        "kernels": ["cpu", _KERNELS_VERSION, platform.machine(), sizing.isa],
        "kv_dtypes": sizing.layer_dtypes,
        # Without defaults, so that a field which a later release adds leaves the name as it is.
        "config": model.config.model_dump(exclude_defaults=True),
        "weights": checksums,
    }
    return sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def _checksum(parts: Iterable[Any]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
