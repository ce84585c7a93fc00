"""From what a user calls a model to a folder or a file on this machine."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from headstart.checkpoint import files, layouts
from headstart.checkpoint.base import Source
from headstart.checkpoint.files import Files
from headstart.errors import ModelError

logger = logging.getLogger(__name__)


def locate(source: Source, vet: Callable[[Files], object]) -> Path:
    """The path of that name, or else the hub model of that id, downloaded if need be.

    `vet` gets only config.json, and may raise to spare the rest of the download.
    """
    return find_local(source) or download(source, vet)


def find_local(source: Source) -> Path | None:
    path = os.path.expanduser(source.model)
    if os.path.exists(path):
        return Path(path)
    cached = _cached_folder(source)  # so that a second start needs no network
    return cached if cached and _is_whole(cached) else None


def download(source: Source, vet: Callable[[Files], object], *, whole: bool = True) -> Path:
    """Without `whole`, only config.json."""
    from huggingface_hub import errors

    try:
        return _download(source, vet, whole)
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub id such as owner/name. Check the path."
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on huggingface.co, then set HF_TOKEN."
    except errors.RepositoryNotFoundError:
        problem = (
            "is neither a folder nor a model on the Hugging Face hub. "
            "Check the name, or set HF_TOKEN if the model is private."
        )
    except errors.RevisionNotFoundError:
        problem = f"has no revision {source.revision!r}. Give one of its branches, tags or commits."
    except ModelError:
        raise
    except Exception as error:  # the hub's client passes on the errors of several HTTP libraries
        problem = (
            f"is not a folder and could not be downloaded: {str(error).strip()}\n"
            "Check the name, the network and the free disk space, or give a local folder."
        )
    raise ModelError(f"The model {source.model!r} {problem}")


def _cached_folder(source: Source) -> Path | None:
    """Reads the hub cache's documented layout, since importing its client takes 0.1 s."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *source.model.split("/")]))
    revision = source.revision or "main"
    try:
        branch = repository / "refs" / revision
        folder = (
            repository / "snapshots" / (branch.read_text().strip() if branch.exists() else revision)
        )
        return folder if folder.exists() else None
    except (OSError, ValueError):
        return None


def _is_whole(folder: Path) -> bool:
    # Weights are downloaded last, so the optional files were already looked for.
    found, weights = Files.find(folder), layouts.first_weights(folder)
    if not (weights and found.vocabulary and files.CONFIG in found):
        return False
    return all(shard.exists() for shard in layouts.shards_of(weights))


def _download(source: Source, vet: Callable[[Files], object], whole: bool) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    model, revision = source.model, source.revision
    listed = {file.rfilename: b"" for file in model_info(model, revision=revision).siblings or ()}
    if files.CONFIG not in listed:
        raise ModelError(f"{model} has no {files.CONFIG}. Choose a model in Hugging Face's layout.")
    folder = Path(hf_hub_download(model, files.CONFIG, revision=revision)).parent
    vet(Files.find(folder))
    if not whole:
        return folder

    def fetch(*names: str) -> None:
        for name in filter(listed.__contains__, names):
            # The folder is named for a commit, so all the files come from the same one.
            hf_hub_download(model, name, revision=folder.name)

    logger.info("Downloading %s", model)
    fetch(*Files(folder, listed).used)
    if weights := next((name for name in layouts.WEIGHTS if name in listed), None):
        fetch(weights)
        fetch(*(shard.name for shard in layouts.shards_of(folder / weights)))
    return folder
