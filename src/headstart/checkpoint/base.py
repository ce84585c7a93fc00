"""Where a model is to be found, and what any layout of it gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headstart.checkpoint.files import Files
from headstart.checkpoint.tensors import StoredTensor
from headstart.checkpoint.watch import MappedFile, Snapshot


@dataclass(frozen=True)
class Source:
    model: str  # a hub id, a folder or a compiled artifact
    revision: str | None = None
    tokenizer: Path | None = None  # a file or a folder, if it lies apart from the weights
    arguments: Path | None = None  # likewise, Meta's params.json or model_args.json
    artifact_path: Path | None = None  # an artifact to start from, made anew when it is out of date
    also_in: tuple[Path, ...] = ()  # folders for small files that the checkpoint's own lacks


@dataclass(frozen=True)
class PackedMatrix:
    dtype: str
    inputs: int
    outputs: int
    gated: bool
    memory: NDArray[np.uint8]
    file: MappedFile | None = None  # if the memory is an artifact's


@dataclass(frozen=True)
class Checkpoint:
    layout: str  # for people to read
    files: Files
    tensors: Mapping[str, StoredTensor]
    weight_files: Collection[Path] = ()
    # These two belong to compiled artifacts.
    matrices: Mapping[str, PackedMatrix] = field(default_factory=dict)
    dtype: str | None = None
    snapshot: Snapshot = field(init=False)  # of the weights' files, when they were opened

    def __post_init__(self) -> None:
        object.__setattr__(self, "snapshot", Snapshot(self.weight_files))
