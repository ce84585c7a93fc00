"""From what a user calls a model to a folder on this machine."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from headstart.checkpoint import files
from headstart.errors import ModelError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    files.GENERATION_CONFIG,
    files.CHAT_TEMPLATE,
    files.TOOL_TEMPLATE,
    files.SPECIAL_TOKENS,
    files.TOKENIZER_CONFIG,
    files.TOKENIZER,
)


def locate(model: str, vet: Callable[[Path], object]) -> Path:
    """The folder named `model`, or else the hub model of that id, downloaded if need be.

    `vet` gets a folder with only config.json in it, and may raise to spare the download.
    """
    # Unlike Path's methods, these answer False for a name that no file could have.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{model} is a file. Give the folder that holds {files.CONFIG}.")

    if (cached := _cached_folder(model)) and _is_whole(cached):
        return cached  # a second start needs no network

    from huggingface_hub import errors

    try:
        return _download(model, vet)
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub id such as owner/name. Check the path."
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on huggingface.co, then set HF_TOKEN."
    except errors.RepositoryNotFoundError:
        problem = (
            "is neither a folder nor a model on the Hugging Face hub. "
            "Check the name, or set HF_TOKEN if the model is private."
        )
    except ModelError:
        raise
    except Exception as error:  # the hub's client passes on the errors of several HTTP libraries
        problem = (
            f"is not a folder and could not be downloaded: {str(error).strip()}\n"
            "Check the name, the network and the free disk space, or give a local folder."
        )
    raise ModelError(f"The model {model!r} {problem}")


def _cached_folder(model: str) -> Path | None:
    """Reads the hub cache's documented layout, since importing its client takes 0.1 s."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def _is_whole(folder: Path) -> bool:
    # Weights are downloaded last, so the optional files were already looked for.
    needed = [files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG, *files.weight_files(folder)]
    return all((folder / name).exists() for name in needed)


def _download(model: str, vet: Callable[[Path], object]) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    logger.info("Downloading %s", model)
    present = {file.rfilename for file in model_info(model).siblings or ()}
    if files.CONFIG not in present:
        raise ModelError(f"{model} has no {files.CONFIG}. Choose a model in Hugging Face's layout.")
    folder = Path(hf_hub_download(model, files.CONFIG)).parent
    vet(folder)

    def fetch(*names: str) -> None:
        for name in filter(present.__contains__, names):
            # The folder is named for a commit, so all the files come from the same one.
            hf_hub_download(model, name, revision=folder.name)

    fetch(*_SMALL_FILES, files.WEIGHTS if files.WEIGHTS in present else files.WEIGHTS_INDEX)
    fetch(*files.weight_files(folder))
    return folder
