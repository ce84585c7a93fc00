"""Names everything that decides the bits of a page, so that stored pages serve only their like."""

import json
import platform
from collections.abc import Mapping
from hashlib import sha256

import numpy as np

from headstart.backends.cpu.sizing import Sizing
from headstart.checkpoint.base import PackedMatrix
from headstart.checkpoint.checksums import checksums
from headstart.model.weights import Model

# To be raised with any change to what the kernels compute, or to how a page is laid out.
_KERNELS_VERSION = 1
_SKETCHES_VERSION = 1  # the same, for a change that leaves dense pages as they are


def numerics_id(model: Model, matrices: Mapping[str, PackedMatrix], sizing: Sizing) -> bytes:
    contents = {name: tensor.slabs() for name, tensor in model.unpacked.items()}
    contents |= {name: iter([matrix.memory]) for name, matrix in matrices.items()}
    facts: dict[str, object] = {
        "kernels": ["cpu", _KERNELS_VERSION, platform.machine(), sizing.isa],
        "kv_dtypes": sizing.layer_dtypes,
        # Without defaults, so that a field which a later release adds leaves the name as it is.
        "config": model.config.model_dump(exclude_defaults=True),
        "weights": checksums(contents),
    }
    # Only what a prompt computed is ever stored, so how much decoding keeps does not count.
    if (policy := sizing.policy).sketched:
        bases = [] if policy.bases is None else [np.ascontiguousarray(policy.bases)]
        facts["sketches"] = [
            _SKETCHES_VERSION,
            policy.sketched,
            policy.scored,
            bool(policy.rank),
            checksums({"bases": bases}),
        ]
    if policy.coverage is not None:
        facts["coverage"] = policy.coverage
    return sha256(json.dumps(facts, sort_keys=True).encode()).digest()
