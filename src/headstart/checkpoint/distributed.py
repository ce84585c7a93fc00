"""Folders written by torch.distributed.checkpoint, read without torch.

A pickle lists each tensor's pieces. Each piece is a torch.save file within its rank's file.
"""

import io
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from headstart.checkpoint import files
from headstart.checkpoint.pickles import Call, read_pickle
from headstart.checkpoint.tensors import Extent, Piece, Shape, StoredTensor, assemble
from headstart.checkpoint.torch_files import as_model_error, as_shape, read_tensor

METADATA = ".metadata"

_ALLOWED = re.compile(
    r"torch\.distributed\.(checkpoint|_shard\.sharded_tensor)\.metadata\.\w+"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.(Size|bool|b?float\d+|u?int\d+|serialization\._get_layout)"
    r"|(builtins|__builtin__)\.getattr"  # how early versions of Python 3.11 pickle an enum
    r"|pathlib\.(_local\.)?PosixPath"
)


def read_distributed(folder: Path) -> dict[str, StoredTensor]:
    path = folder / METADATA
    with as_model_error(path):
        match read_pickle(io.BytesIO(files.read_bytes(path)), _ALLOWED):
            case Call(
                state={"state_dict_metadata": dict(entries), "storage_data": dict(locations)}
            ):
                return _assemble_all(path, entries, locations)
        raise ValueError("it does not list tensors")


def _assemble_all(
    path: Path, entries: dict[Any, Any], locations: dict[Any, Any]
) -> dict[str, StoredTensor]:
    shapes = {
        name: _numbers(entry.state["size"])
        for name, entry in entries.items()  # the others are pickled objects, such as a step count
        if isinstance(entry, Call) and isinstance(entry.state, dict) and "size" in entry.state
    }
    pieces = defaultdict(list)
    for index, location in locations.items():
        match index, location:
            case Call(state={"fqn": str(name), **rest}), Call(
                state={"relative_path": file, "offset": start, "length": size}
            ):
                if name in shapes:
                    extent = Extent(files.neighbour(path, file), *as_shape((start, size)))
                    pieces[name].append(
                        Piece(_numbers(rest.get("offset")), read_tensor(extent, name))
                    )
            case _:
                raise ValueError("it does not say where a tensor lies")
    return {name: assemble(name, shapes[name], pieces[name]) for name in pieces}


def _numbers(size: Any) -> Shape:
    match size:
        case Call("torch.Size", (numbers,)):
            return as_shape(numbers)
    raise ValueError("a size is missing")
