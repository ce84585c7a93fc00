"""Checksums of weights. Size and date are not enough: two fine-tunes in an image can share both."""

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headstart import machine


def checksums(contents: Mapping[str, Iterable[Any]]) -> dict[str, int]:
    """For each name, the CRC-32 of its buffers."""
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        return dict(zip(contents, pool.map(_checksum, contents.values()), strict=True))


def _checksum(parts: Iterable[Any]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
