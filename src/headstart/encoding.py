"""Turns the bytes of a text file into text, in the same way for every file that a user gives."""

from typing import Literal

import webencodings


def decode_text(data: bytes, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decode as UTF-8, unless a byte order mark says UTF-16, as in files that Windows saves.

    Use "replace" for a format with comments, where a stray Latin-1 byte does no harm.
    """
    text, _ = webencodings.decode(data, "utf-8", errors)
    return text
