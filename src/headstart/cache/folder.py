"""A folder of page files within a size limit, which other processes may be using too.

The files are the only state. Each appears whole, by a rename, and any may vanish at any time.
"""

import errno
import logging
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headstart.backends.base import PageBytes
from headstart.cache import page_files
from headstart.cache.addresses import TOKEN_BYTES, Address
from headstart.cache.index import PrefixIndex
from headstart.errors import SettingsError
from headstart.locks import locked

logger = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{40}\.(page|partial)")
_COARSEST_MTIME = 2  # seconds


class _Entry(NamedTuple):
    size: int
    address: Address | None  # None: of another version, so it only counts towards the limit


class Folder:
    """`find`, `read` and `use` may be called from any thread, and the rest from one."""

    def __init__(self, cache_dir: Path, most_bytes: int, page_tokens: int, page_bytes: int) -> None:
        self.path = cache_dir.expanduser().absolute() / "pages"
        self._most_bytes, self.page_bytes = most_bytes, page_bytes
        whole_page = Address(b"", bytes(page_tokens * TOKEN_BYTES))
        self.most_pages = most_bytes // page_files.size_for(whole_page, page_bytes)
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._index, self._lock = PrefixIndex[str](), threading.Lock()
        self.bytes, self._listed_mtime = 0, 0.0
        try:
            self._create()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass
                raise SettingsError(
                    f"Cannot keep the cache in {self.path}: {error.strerror}. "
                    "Give cache_dir a folder of your own that you can write to."
                ) from None
        self.rescan()
        logger.info("The disk cache in %s holds %d MB", self.path, self.bytes // 10**6)

    def find(self, wanted: Sequence[Address]) -> tuple[Address, int] | None:
        """The stored page that shares most with one of these, and how many tokens that is."""
        with self._lock:
            match = self._index.longest_of(wanted)
            stored = self._entries[match.page].address if match else None
        return (stored, match.length) if stored and match else None

    def read(self, address: Address) -> PageBytes | None:
        name = page_files.name_for(address)
        self.use(address)
        try:
            return page_files.read(self.path / name, address, self.page_bytes)
        except page_files.DamagedError:
            self._discard_damaged(name)
        except OSError:
            self._forget(name)
        return None

    def write(self, address: Address, page: PageBytes) -> None:
        """Raises OSError. There is no fsync, since the checksum finds what a crash tore."""
        size = page_files.size_for(address, len(page))
        if self.use(address):
            return
        path = self.path / page_files.name_for(address)
        partial = path.with_suffix(".partial")
        self._create()  # someone may have cleared the cache by deleting it
        self._shrink_to(self._most_bytes - size)
        # BlockingIOError: another process is writing this very page.
        with suppress(BlockingIOError), locked(partial, wait=False, mode=0o600) as file:
            try:
                file.truncate(0)
                page_files.write(file, address, page)
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)
                raise
            self._remember(path.name, _Entry(size, address))
        with self._lock:
            outgrown = self._index.covered(address)
        if outgrown:
            self._delete(outgrown)

    def use(self, address: Address) -> Path | None:
        """The file that has all these tokens, which is now the last to be evicted."""
        with self._lock:
            if (name := self._index.covering(address)) is None:
                return None
            self._entries.move_to_end(name)
        if os.path.isfile(path := self.path / name):
            return path
        self._forget(name)
        return None

    def touch(self, address: Address) -> None:
        """Have that last beyond this process."""
        if path := self.use(address):
            now = time.time_ns()  # the kernel's own stamps are too coarse to keep the order
            with suppress(OSError):
                os.utime(path, ns=(now, now))

    def rescan(self) -> None:
        """Learn what other processes have added and removed."""
        try:
            mtime = self.path.stat().st_mtime
            if mtime == self._listed_mtime:
                return
            # A change in the same tick of the clock would go unseen, so a recent time is not kept.
            self._listed_mtime = mtime if time.time() - mtime > _COARSEST_MTIME else 0
            names = set(os.listdir(self.path))  # noqa: PTH208  # paths would take ten times as long
        except OSError:
            names = set()
        with self._lock:
            known = set(self._entries)
        for name in known - names:
            self._forget(name)
        found = filter(None, map(self._examine, filter(_OURS.fullmatch, names - known)))
        for _, name, entry in sorted(found):
            self._remember(name, entry)
        self._shrink_to(self._most_bytes)

    def _create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid():  # whoever can plant a page can change an answer
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if status.st_mode & 0o777 != 0o700:
            self.path.chmod(0o700)

    def _examine(self, name: str) -> tuple[int, str, _Entry] | None:
        path = self.path / name
        try:
            if path.suffix == ".page":
                status = path.stat()
                entry = _Entry(status.st_size, page_files.read_address(path))
                return status.st_mtime_ns, name, entry
            with locked(path, wait=False, mode=0o600):  # so its writer has died
                path.unlink()
        except page_files.DamagedError:
            self._discard_damaged(name)
        except OSError:
            pass
        return None

    def _shrink_to(self, size: int) -> None:
        while self.bytes > size:
            with self._lock:
                oldest = next(iter(self._entries), "")
            if oldest:
                self._delete(oldest)

    def _discard_damaged(self, name: str) -> None:
        logger.warning("%s is damaged, so its tokens will be read again.", self.path / name)
        self._delete(name)

    def _delete(self, name: str) -> None:
        self._forget(name)
        with suppress(OSError):
            (self.path / name).unlink()

    def _remember(self, name: str, entry: _Entry) -> None:
        self._forget(name)
        with self._lock:
            self._entries[name] = entry
            self.bytes += entry.size
            if entry.address:
                self._index.add(entry.address, name)

    def _forget(self, name: str) -> None:
        with self._lock:
            if entry := self._entries.pop(name, None):
                self.bytes -= entry.size
                if entry.address:
                    self._index.remove(entry.address, name)
