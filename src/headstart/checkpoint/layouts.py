"""Tells the layouts of checkpoints apart, and opens each."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from headstart.checkpoint import artifact, distributed, files, meta
from headstart.checkpoint.base import Checkpoint, Source
from headstart.checkpoint.files import Files
from headstart.checkpoint.safetensors_files import read_safetensors
from headstart.checkpoint.tensors import Extent, StoredTensor
from headstart.checkpoint.torch_files import read_state_dict, read_tensor
from headstart.errors import ModelError

Tensors = dict[str, StoredTensor]

_PICKLED = "pytorch_model.bin"
_SPLIT_INDEX = f"{_PICKLED}/key_to_filename.json"
# In order of preference. Each may be sharded instead, with an index beside the shards.
_READERS: dict[str, Callable[[Path], Tensors]] = {
    "model.safetensors": read_safetensors,
    _PICKLED: read_state_dict,
}
WEIGHTS = [name + suffix for name in _READERS for suffix in ("", ".index.json")]


def open_checkpoint(path: Path, source: Source) -> Checkpoint:
    if not path.is_dir():
        return artifact.read(path)
    if weights := first_weights(path):
        found = _small_files(source, path)
        if files.CONFIG not in found:
            raise ModelError(
                f"{path} has no {files.CONFIG}. Give the folder of a whole checkpoint."
            )
        if weights.is_dir():
            tensors = _read_split(path / _SPLIT_INDEX)
            return Checkpoint("Neuron split", found, tensors, list(weights.iterdir()))
        name, shards = weights.name.removesuffix(".index.json"), shards_of(weights)
        tensors = {k: v for shard in shards for k, v in _READERS[name](shard).items()}
        return Checkpoint(name, found, tensors, shards)
    if any(path.glob(meta.SHARDS)) or (path / distributed.METADATA).exists():
        return _open_meta(path, source)
    if (path / artifact.USUAL_NAME).exists():
        return artifact.read(path / artifact.USUAL_NAME)
    lacking = "weights" if (path / files.CONFIG).exists() else f"{files.CONFIG} and no weights"
    raise ModelError(
        f"{path} has no {lacking}. A checkpoint's folder holds {', '.join(_READERS)}, their "
        "shards, consolidated.00.pth, or what torch.distributed.checkpoint wrote."
    )


def holds_checkpoint(folder: Path) -> bool:
    marks = *WEIGHTS, "consolidated.00.pth", distributed.METADATA, artifact.USUAL_NAME
    return any(os.path.exists(folder / mark) for mark in marks)


def first_weights(folder: Path) -> Path | None:
    """The preferred file of weights in Hugging Face's layout, or the index of its shards."""
    return next((folder / name for name in WEIGHTS if (folder / name).exists()), None)


def shards_of(weights: Path) -> list[Path]:
    if weights.suffix != ".json":
        return [weights]
    shards = files.read_json(weights).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{weights} has no weight_map. Correct or replace it.")
    return sorted({files.neighbour(weights, name) for name in shards.values()})


def _read_split(index: Path) -> Tensors:
    return {
        name: read_tensor(Extent.whole(files.neighbour(index, file)), name)
        for name, file in files.read_json(index).items()
    }


def _open_meta(folder: Path, source: Source) -> Checkpoint:
    # Meta's download has the tokenizer above the weights, and the converter its arguments too.
    folders = folder, folder.resolve().parent
    places = [source.arguments, *(each / name for each in folders for name in meta.ARGUMENT_FILES)]
    path = next((place for place in places if place and place.exists()), None)
    if path is None:
        raise ModelError(f"{folder} has no {' or '.join(meta.ARGUMENT_FILES)}. Put it there.")
    arguments = meta.read_arguments(path)
    if shards := sorted(folder.glob(meta.SHARDS)):
        expected = [folder / f"consolidated.{number:02}.pth" for number in range(len(shards))]
        layout, tensors = "Meta's shards", meta.read_shards(expected, arguments)
    else:
        layout, tensors = "torch.distributed.checkpoint", distributed.read_distributed(folder)
    config, tensors = meta.convert(tensors, arguments)

    found = _small_files(source, folder)
    sources = {**found.sources, files.CONFIG: json.dumps(config).encode()}
    if not found.vocabulary and (above := folders[1] / files.TOKENIZER_MODEL).exists():
        sources[files.TOKENIZER_MODEL] = above
    return Checkpoint(
        layout, Files(folder, sources), tensors, shards or list(folder.glob("*.distcp"))
    )


def _small_files(source: Source, folder: Path) -> Files:
    found, tokenizer = Files.find(folder, *source.also_in), source.tokenizer
    if tokenizer is None:
        return found
    if tokenizer.is_dir():
        own = {k: v for k, v in Files.find(tokenizer).sources.items() if k != files.CONFIG}
    else:
        own = {files.TOKENIZER if tokenizer.suffix == ".json" else files.TOKENIZER_MODEL: tokenizer}
    replaced = {name for form in files.VOCABULARIES for name in form}
    return Files(folder, {k: v for k, v in found.sources.items() if k not in replaced} | own)
