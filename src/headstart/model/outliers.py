"""Finds the layers whose keys need more bits than the rest.

Some of Qwen2's key biases, and of Qwen3's key gains, are a hundred times their neighbours. What
tells one key from another is then a hundredth of its length, which is about one step of int8.
Both are weights, so the damage can be predicted without running the model.
"""

import numpy as np

from headstart.model.weights import Vector

# The deviation of a score, before softmax, that rounding may cause. It is about 0.01 in int8 when
# queries and keys have no outliers.
_MAX_NOISE = 0.06

# The deviation of a rounded product, as a share of its operands' typical size.
_INT8_ERROR, _FP16_ERROR, _BF16_ERROR = 0.0085, 0.0002, 0.0017


def lossy_kv_dtypes(queries: Vector, keys: Vector, scale: float) -> frozenset[str]:
    """The KV dtypes whose rounding would visibly change a layer's attention scores.

    `queries` and `keys` give each dimension's typical magnitude, as [heads, head size].
    """
    keys = keys.repeat(len(queries) // len(keys), axis=0)
    # int8 rotates a head first, which spreads the error evenly. A float errs in proportion.
    spread = (np.linalg.norm(queries, axis=1) * np.sqrt(np.square(keys).mean(axis=1))).max()
    in_place = np.linalg.norm(queries * keys, axis=1).max()
    noise = {
        "int8": spread * _INT8_ERROR,
        "bf16": in_place * _BF16_ERROR,
        "fp16": in_place * _FP16_ERROR,
    }
    return frozenset(dtype for dtype, each in noise.items() if each * scale > _MAX_NOISE)


def safe_kv_dtype(wanted: str, lossy: frozenset[str]) -> str:
    return next(dtype for dtype in (wanted, "fp16", "fp32") if dtype not in lossy)
