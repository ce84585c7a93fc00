"""Reads the server's API keys, by one rule for the flag, the variable and the file.

Whatever is accepted here lets a client in. So anything that looks like a comment, a separator, a
quoted string or an unexpanded variable is refused, and an error never repeats the key.
"""

import re
from pathlib import Path

from headstart.errors import SettingsError
from headstart.text.files import read_text

_MISTAKES = {
    r"^$": "is empty",
    r"\s": "has a space",
    r"[^!-~]": "has a character outside ASCII",
    r",": "has a comma",
    r"[\"'`]": "has a quote",
    r"^(//|--|[^\w+/-])": "starts like a comment or a placeholder",
    r":$|=[^=]": "looks like a heading or NAME=value",
    r"^[\W_]+$": "has no letter or digit",
}


def checked_key(key: str, where: str) -> str:
    """Return the key, or raise an error that says `where` it came from."""
    for pattern, mistake in _MISTAKES.items():
        if re.search(pattern, key):
            raise SettingsError(
                f"{where} {mistake}. Write the key alone, as clients send it after Bearer. "
                "`openssl rand -hex 24` makes a good one."
            )
    return key


def read_keys(path: Path, origin: str) -> list[str]:
    """Read one key from each line. A line that starts with # is a comment."""
    lines = map(str.strip, re.split(r"\r\n?|\n", read_text(path, origin, "replace")))
    keys = [
        checked_key(line, f"Line {number} of {path}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]
    if not keys:
        raise SettingsError(f"{path} holds no key. Write one on each line.")
    return keys
