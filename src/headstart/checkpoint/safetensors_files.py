"""Files in the safetensors format."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from headstart.checkpoint.files import damaged, unreadable
from headstart.checkpoint.tensors import Extent, StoredTensor

_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks every shape and offset against the file, but can only copy tensors
        # out, and not in bf16.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except SafetensorError as error:
        raise damaged(path, error) from None
    except OSError as error:
        raise unreadable(path, error) from None
    header.pop("__metadata__", None)

    def tensor(name: str, entry: dict[str, Any]) -> StoredTensor:
        start, end = entry["data_offsets"]
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        extent = Extent(path, data_start + start, end - start)
        return StoredTensor.at(extent, name, dtype, tuple(entry["shape"]))

    return {name: tensor(name, entry) for name, entry in header.items()}
