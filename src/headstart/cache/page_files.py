"""One page of KV as a file. docs/caching.md describes the format.

Every later release must read what this one writes.
"""

import os
import struct
import zlib
from hashlib import sha256
from io import FileIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from headstart.backends.base import PageBytes
from headstart.cache.hashes import PageKey

VERSION = 1

_MAGIC = b"\x89HSPAGE\n"
_HEADER = struct.Struct("<8sIIQ32s")  # magic, version, the sizes of tokens and of KV, prefix hash
_CHECKSUM_BYTES = 4


class DamagedError(Exception):
    """A file is not the page that its name says."""


def name_for(key: PageKey) -> str:
    return f"{sha256(key.prefix_hash + key.tokens).hexdigest()[:40]}.page"


def size_for(key: PageKey, page_bytes: int) -> int:
    return _HEADER.size + len(key.tokens) + page_bytes + _CHECKSUM_BYTES


def write(file: BinaryIO, key: PageKey, page: PageBytes) -> None:
    head = _head(key, len(page))
    file.writelines([head, page.data, _checksum(head, page)])
    file.flush()


def read_key(path: Path) -> PageKey | None:
    """None for a file of another version, which a newer server on the same folder may want."""
    with _open(path) as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise DamagedError
        _, version, token_bytes, _, prefix_hash = _HEADER.unpack(header)
        if version != VERSION:
            return None
        key = PageKey(prefix_hash, file.read(min(token_bytes, 2**16)))
    if name_for(key) != path.name:
        raise DamagedError
    return key


def read(path: Path, key: PageKey, page_bytes: int) -> PageBytes:
    head, page = _head(key, page_bytes), np.empty(page_bytes, np.uint8)
    with _open(path) as file:
        intact = (
            file.read(len(head)) == head
            and file.readinto(page.data) == page_bytes
            and file.read(_CHECKSUM_BYTES + 1) == _checksum(head, page)
        )
    if not intact:
        raise DamagedError
    return page


def _open(path: Path) -> FileIO:
    return FileIO(
        path, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    )


def _head(key: PageKey, page_bytes: int) -> bytes:
    header = _HEADER.pack(_MAGIC, VERSION, len(key.tokens), page_bytes, key.prefix_hash)
    return header + key.tokens


def _checksum(head: bytes, page: PageBytes) -> bytes:
    return zlib.crc32(page.data, zlib.crc32(head)).to_bytes(_CHECKSUM_BYTES, "little")
