"""Reads a text file that a flag names, such as a prompt to preload or a list of API keys."""

from pathlib import Path
from typing import Literal

from headstart.encoding import decode_text
from headstart.errors import SettingsError


def read_text(path: Path, flag: str, errors: Literal["strict", "replace"] = "strict") -> str:
    """The file's exact text, line endings included, except for a byte order mark."""
    try:
        return decode_text(path.read_bytes(), errors)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
