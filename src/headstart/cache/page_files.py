"""One page of K/V as a file. docs/caching.md describes the format.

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
from headstart.cache.hashes import Address

VERSION = 1

_MAGIC = b"\x89HSPAGE\n"
_HEADER = struct.Struct("<8sIIQ32s")  # magic, version, the sizes of tokens and of K/V, the place
_CHECKSUM_BYTES = 4


class DamagedError(Exception):
    pass


def name_for(address: Address) -> str:
    return f"{sha256(address.place + address.tokens).hexdigest()[:40]}.page"


def size_for(address: Address, page_bytes: int) -> int:
    return _HEADER.size + len(address.tokens) + page_bytes + _CHECKSUM_BYTES


def write(file: BinaryIO, address: Address, page: PageBytes) -> None:
    head = _head(address, len(page))
    file.writelines([head, page.data, _checksum(head, page)])
    file.flush()


def read_address(path: Path) -> Address | None:
    """None for a file of another version, which a newer server on the same folder may want."""
    with _open(path) as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise DamagedError
        _, version, token_bytes, _, place = _HEADER.unpack(header)
        if version != VERSION:
            return None
        address = Address(place, file.read(min(token_bytes, 2**16)))
    if name_for(address) != path.name:
        raise DamagedError
    return address


def read(path: Path, address: Address, page_bytes: int) -> PageBytes:
    head, page = _head(address, page_bytes), np.empty(page_bytes, np.uint8)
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


def _head(address: Address, page_bytes: int) -> bytes:
    header = _HEADER.pack(_MAGIC, VERSION, len(address.tokens), page_bytes, address.place)
    return header + address.tokens


def _checksum(head: bytes, page: PageBytes) -> bytes:
    return zlib.crc32(page.data, zlib.crc32(head)).to_bytes(_CHECKSUM_BYTES, "little")
