"""A checkpoint's tensors, mapped from safetensors files rather than read."""

import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headstart.checkpoint import files
from headstart.errors import ModelError

# Our name for each float type, and what numpy holds it in.
_FLOAT_TYPES = {"F32": ("fp32", "<f4"), "F16": ("fp16", "<f2"), "BF16": ("bf16", "<u2")}
FLOAT_DTYPES = tuple(name for name, _ in _FLOAT_TYPES.values())

_SLAB_BYTES = 8 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # one of FLOAT_DTYPES, or else the file's own name for it
    array: NDArray[Any]  # empty unless the tensor holds floats
    file: mmap.mmap

    def transposed(self) -> Self:
        return replace(self, array=self.array.T)

    def to_float32(self) -> NDArray[np.float32]:
        if self.dtype == "bf16":
            return (self.array.astype(np.uint32) << 16).view(np.float32)
        return self.array.astype(np.float32)

    def slabs(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Runs of rows, each contiguous and with the number of its first row.

        What has been read leaves this process's memory again, so loading never holds the
        checkpoint beside its packed copy.
        """
        rows = max(1, _SLAB_BYTES // self.array[0].nbytes)
        for first in range(0, len(self.array), rows):
            yield first, np.ascontiguousarray(self.array[first : first + rows])
            self.file.madvise(mmap.MADV_DONTNEED)


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in files.weight_files(folder):
        tensors |= _map_file(folder / name)
    return tensors


def _map_file(path: Path) -> dict[str, StoredTensor]:
    if not path.exists():
        raise ModelError(
            f"{path.parent} has no {path.name}. Download the checkpoint again, or convert it if "
            "its weights are not in safetensors."
        )
    try:
        # The library checks every shape and offset against the file, but can only copy tensors
        # out, and not in bf16.
        with safe_open(path, framework="numpy"), path.open("rb") as opened:
            file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None

    data_start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:data_start])
    header.pop("__metadata__", None)

    def view(name: str, entry: dict[str, Any]) -> StoredTensor:
        if entry["dtype"] not in _FLOAT_TYPES:
            return StoredTensor(name, entry["dtype"], np.empty(0), file)
        dtype, holder = _FLOAT_TYPES[entry["dtype"]]
        start = data_start + entry["data_offsets"][0]
        return StoredTensor(name, dtype, np.ndarray(entry["shape"], holder, file, start), file)

    return {name: view(name, entry) for name, entry in header.items()}
