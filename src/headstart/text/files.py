"""Text files that a user names."""

from pathlib import Path

from headstart.checkpoint.files import encoding_of
from headstart.errors import SettingsError


def read_text(path: Path, flag: str) -> str:
    """Exactly as it stands, line endings included, but for a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(encoding_of(data))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
