"""Unpacks .mar and .tar.gz files safely: no path may leave the folder, and size is bounded."""

import gzip
import os
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from headstart.errors import ModelError

SUFFIXES = ".mar", ".tar.gz", ".tgz", ".zip"

_MAX_FILES = 20_000
# Weights hardly compress at all, and the rest is small.
_MAX_EXPANSION, _SMALL_BYTES = 20, 256 << 20
_MAX_READ = 1 << 20


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def unpack(archive: Path, folder: Path) -> None:
    """Files get at most the archive's permissions, since packed weights inherit theirs."""
    try:
        status = archive.stat()
        room = min(_SMALL_BYTES + _MAX_EXPANSION * status.st_size, shutil.disk_usage(folder).free)
        left = room
        for count, member in enumerate(_members(archive)):
            left -= member.size
            if left < 0 or count >= _MAX_FILES:
                raise ModelError(
                    f"{archive} unpacks to more than {room // 10**6} MB or {_MAX_FILES} files. "
                    "Free some space in the temporary folder, or unpack it and give its folder."
                )
            name = _inside(member.name)
            if source := member.open():
                for parent in reversed(name.parents):
                    (folder / parent).mkdir(0o700, exist_ok=True)
                with source:
                    _write(source, folder / name, status)
    except ModelError:
        raise
    except Exception as error:  # the standard readers raise a dozen kinds on bad input
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ModelError(
            f"Cannot unpack {archive}: {str(cause)[:200]}. Build or copy it again."
        ) from None


def _write(source: IO[bytes], target: Path, archive: os.stat_result) -> None:
    target.unlink(missing_ok=True)  # a name can occur twice, and the first may be read-only
    mode = archive.st_mode & 0o666 | stat.S_IRUSR
    with open(target, "xb", opener=partial(os.open, mode=mode)) as out:
        shutil.copyfileobj(source, out, _MAX_READ)
    # What the archive grants to its own group alone must not pass to another group.
    if (made := target.stat()).st_gid != archive.st_gid and not mode & stat.S_IROTH:
        target.chmod(made.st_mode & stat.S_IRWXU)


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name!r} would lie outside its folder")
    return path


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return _tar_members(archive) if is_gzip else _zip_members(archive)


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        for entry in opened.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise ValueError(f"{entry.filename!r} is a link")
            # The other methods inflate a whole block at once, however large that makes it.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{entry.filename!r} is neither stored nor deflated")
            if not entry.is_dir():
                yield _Member(entry.filename, entry.file_size, partial(opened.open, entry))


def _tar_members(archive: Path) -> Iterator[_Member]:
    with _BoundedGzip(archive) as file, tarfile.open(fileobj=file, mode="r:") as opened:
        for entry in opened:
            if not (entry.isfile() or entry.isdir()) or entry.size < 0:
                raise ValueError(f"{entry.name!r} is not a plain file")
            yield _Member(entry.name, entry.size, partial(opened.extractfile, entry))
        while file.read(_MAX_READ):  # the checksum comes last
            if file.tell() > opened.offset + 16 * _MAX_READ:
                raise ValueError("it goes on after its last file")


class _BoundedGzip(gzip.GzipFile):
    """tarfile reads a header's extensions in one piece, whatever size they claim."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MAX_READ:
            raise ValueError("a header is too long")
        return super().read(size)
