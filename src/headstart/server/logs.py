"""The files under logs/, with lines as TorchServe writes them."""

import logging
import os
from logging.handlers import RotatingFileHandler
from pathlib import Path

from headstart.errors import SettingsError

_FORMAT = logging.Formatter("%(asctime)s,%(msecs)03d - %(message)s", "%Y-%m-%dT%H:%M:%S")
_ROLL_OVER_BYTES, _KEPT_FILES = 100 << 20, 5


def server_log(*, also_to_stderr: bool) -> Path:
    """Without `also_to_stderr`, the caller is about to point standard error at the file."""
    handler, root = _handler("ts_log.log", "LOG_LOCATION"), logging.getLogger()
    if also_to_stderr:
        root.addHandler(handler)
    else:
        handler.close()
        root.handlers[0].setFormatter(_FORMAT)
    return Path(handler.baseFilename)


def line_log(name: str, variable: str) -> logging.Logger:
    """`variable` may name another folder for it."""
    logger = logging.Logger(name)
    logger.addHandler(_handler(name, variable))
    return logger


def _handler(name: str, variable: str) -> RotatingFileHandler:
    folder = Path(os.environ.get(variable) or "logs")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(folder / name, "a", _ROLL_OVER_BYTES, _KEPT_FILES, "utf-8")
    except OSError as error:
        raise SettingsError(
            f"Cannot write {folder / name}: {error.strerror}. Set {variable} to another folder."
        ) from None
    handler.setFormatter(_FORMAT)
    return handler
