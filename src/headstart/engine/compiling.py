"""Writes compiled artifacts: on request, or to make a deployment's next start quick."""

import logging
from hashlib import sha256
from pathlib import Path

from headstart.backends.base import Job
from headstart.backends.cpu.packing import pack_each
from headstart.backends.cpu.sizing import Sizing
from headstart.checkpoint import artifact
from headstart.checkpoint.base import Checkpoint
from headstart.errors import ModelError
from headstart.model.reader import read_model
from headstart.settings import Settings
from headstart.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def compile_artifact(
    path: Path, checkpoint: Checkpoint, settings: Settings, fingerprint: str | None = None
) -> None:
    """Raises OSError if it cannot be written."""
    model, files, dtype = read_model(checkpoint), checkpoint.files, settings.dtype
    Tokenizer(files)  # refuses now what could never be served
    matrices = pack_each(Sizing(model, Job(settings, model.config.context)).runtime, model, dtype)
    artifact.write(
        path, files, model.unpacked.items(), matrices, dtype=dtype, fingerprint=fingerprint
    )


def kept_artifact(path: Path, checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """The artifact at `path`, made anew unless it matches; or, failing that, the checkpoint."""
    fingerprint = _fingerprint(checkpoint, settings.dtype)
    if path.exists():
        try:
            if (kept := artifact.read(path)).fingerprint == fingerprint:
                logger.info("Using the packed weights in %s", path)
                return kept
            logger.info("The checkpoint or dtype has changed since %s was packed", path)
        except ModelError as error:
            logger.warning("Packing the weights again. %s", error)
    try:
        compile_artifact(path, checkpoint, settings, fingerprint)
    except OSError as error:
        logger.warning(
            "Cannot keep the packed weights in %s (%s), so every start packs them.",
            path,
            error.strerror,
        )
        return checkpoint
    logger.info("The packed weights are kept for the next start in %s", path)
    return artifact.read(path)


def _fingerprint(checkpoint: Checkpoint, dtype: str) -> str:
    """Small files count by content. Weights count by size and time, as reading them is slow."""
    digest = sha256(dtype.encode())
    for name in checkpoint.files.used:
        digest.update(name.encode() + checkpoint.files.data(name))
    for path in sorted(checkpoint.weight_files):
        status = path.stat()
        digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
