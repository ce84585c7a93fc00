"""The log as JSON, and the files under logs/, with lines as TorchServe writes them."""

import json
import logging
import os
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from headstart.errors import SettingsError

_FORMAT = logging.Formatter("%(asctime)s,%(msecs)03d - %(message)s", "%Y-%m-%dT%H:%M:%S")
_ROLL_OVER_BYTES, _KEPT_FILES = 100 << 20, 5


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = record.args if isinstance(record.args, dict) else {"message": record.getMessage()}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        line = {"time": moment, "level": record.levelname, "logger": record.name, **fields, **trace}
        return json.dumps(line, default=str)


def as_json() -> None:
    logging.captureWarnings(True)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonLines())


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
