"""The disk cache's size limit, kept in its folder so that every process there obeys the same."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from headstart.locks import replacing

FILE = "limit.json"


class _Stored(BaseModel):
    version: Literal[1]
    bytes: PositiveInt


def read(folder: Path) -> int | None:
    try:
        return _Stored.model_validate_json((folder / FILE).read_bytes()).bytes
    except (OSError, ValidationError):
        return None


def write(folder: Path, max_bytes: int) -> None:
    """Raises OSError."""
    with replacing(folder / FILE, mode=0o600) as file:
        file.write(_Stored(version=1, bytes=max_bytes).model_dump_json().encode())
