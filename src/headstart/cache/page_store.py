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
from headstart.cache import limit, page_files
from headstart.cache.hashes import TOKEN_BYTES, PageKey
from headstart.cache.index import PrefixIndex
from headstart.errors import SettingsError
from headstart.locks import locked

logger = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{40}\.(page|partial)")
_COARSEST_MTIME = 2  # seconds
_DEFAULT_LIMIT = 10 * 10**9


class _Entry(NamedTuple):
    size: int
    key: PageKey | None  # None: of another version, so it only counts towards the limit


class PageStore:
    """The page files, an index of them, and their LRU order.

    `find`, `read` and `use` may be called from any thread, and the rest from one.
    `find` and `use` never touch the disk, so the engine's thread can call them.
    """

    def __init__(
        self, cache_dir: Path, max_bytes: int | None, page_tokens: int, page_bytes: int
    ) -> None:
        """`max_bytes` becomes the folder's limit. None keeps the one that it has."""
        self.path = cache_dir.expanduser().absolute() / "pages"
        self._given_limit, self.page_bytes = max_bytes, page_bytes
        whole_page = PageKey(b"", bytes(page_tokens * TOKEN_BYTES))
        self._file_bytes = page_files.size_for(whole_page, page_bytes)
        self._max_bytes = max_bytes or limit.read(self.path) or 0
        if 0 < self._max_bytes < self._file_bytes:
            raise SettingsError(
                f"cache_size is {self._max_bytes} bytes, but one page of this model takes "
                f"{self._file_bytes}. Give a larger size with its unit, such as 50GB."
            )
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._index, self._lock = PrefixIndex[str](), threading.Lock()
        self.bytes, self._listed_mtime = 0, 0.0
        self.lost_files = False  # one has turned out to be gone since the last scan
        try:
            self._create()
            self._store_limit()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass
                raise SettingsError(
                    f"Cannot keep the cache in {self.path}: {error.strerror}. "
                    "Give cache_dir a new folder, in a place that you can write to."
                ) from None
        self.rescan()
        logger.info("The disk cache in %s holds %d MB", self.path, self.bytes // 10**6)

    @property
    def max_pages(self) -> int:
        return self._max_bytes // self._file_bytes

    def find(self, wanted: Sequence[PageKey]) -> tuple[PageKey, int] | None:
        """The stored page that shares most with one of these, and how many tokens that is."""
        with self._lock:
            match = self._index.longest_of(wanted)
            stored = self._entries[match.page].key if match else None
        return (stored, match.length) if stored and match else None

    def read(self, key: PageKey) -> PageBytes | None:
        name = page_files.name_for(key)
        self.use(key)
        try:
            return page_files.read(self.path / name, key, self.page_bytes)
        except page_files.DamagedError:
            self._discard_damaged(name)
        except OSError:
            self._forget(name)
            self.lost_files = True
        return None

    def write(self, key: PageKey, page: PageBytes) -> None:
        """Raises OSError. There is no fsync, since the checksum finds what a crash tore."""
        size = page_files.size_for(key, len(page))
        if self.touch(key):
            return
        path = self.path / page_files.name_for(key)
        partial = path.with_suffix(".partial")
        if self._create():  # someone has cleared the cache by deleting it
            self._store_limit()
        self._shrink_to(self._max_bytes - size)
        # BlockingIOError: another process is writing this very page.
        with suppress(BlockingIOError), locked(partial, wait=False, mode=0o600) as file:
            try:
                file.truncate(0)
                page_files.write(file, key, page)
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)
                raise
            self._remember(path.name, _Entry(size, key))
        with self._lock:
            outgrown = self._index.covered(key)
        if outgrown:
            self._delete(outgrown)

    def use(self, key: PageKey) -> Path | None:
        """Mark the file that holds these tokens as recently used, and return it if there is one."""
        with self._lock:
            if (name := self._index.covering(key)) is None:
                return None
            self._entries.move_to_end(name)
        return self.path / name

    def touch(self, key: PageKey) -> bool:
        """As `use`, and updates the mtime so that LRU order survives a restart. False if gone."""
        if (path := self.use(key)) is None:
            return False
        if not os.path.isfile(path):
            self._forget(path.name)
            return False
        now = time.time_ns()  # the kernel's own stamps are too coarse to keep the order
        with suppress(OSError):
            os.utime(path, ns=(now, now))
        return True

    def rescan(self) -> None:
        """Learn what other processes have added and removed."""
        try:
            mtime = self.path.stat().st_mtime
            if mtime == self._listed_mtime and not self.lost_files:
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
        # A folder that was never given a limit keeps what it holds.
        default = max(_DEFAULT_LIMIT, self.bytes)
        self._max_bytes = limit.read(self.path) or self._max_bytes or default
        self._shrink_to(self._max_bytes)
        self.lost_files = False

    def _store_limit(self) -> None:
        if self._given_limit:
            limit.write(self.path, self._given_limit)

    def _create(self) -> bool:
        """Returns whether the folder is new."""
        is_new = not self.path.is_dir()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid():  # whoever can plant a page can change an answer
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if status.st_mode & 0o777 != 0o700:
            names = [path.name for path in self.path.glob("[!.]*")]
            if names and limit.FILE not in names and not any(map(_OURS.fullmatch, names)):
                raise FileExistsError(errno.EEXIST, "it holds files that are not a cache's")
            self.path.chmod(0o700)
        return is_new

    def _examine(self, name: str) -> tuple[int, str, _Entry] | None:
        path = self.path / name
        try:
            if path.suffix == ".page":
                status = path.stat()
                entry = _Entry(status.st_size, page_files.read_key(path))
                return status.st_mtime_ns, name, entry
            with locked(path, wait=False, mode=0o600):  # so its writer has died
                path.unlink()
        except page_files.DamagedError:
            self._discard_damaged(name)
        except OSError:
            pass
        return None

    def _shrink_to(self, size: int) -> None:
        while self.bytes > max(0, size):
            with self._lock:
                oldest = next(iter(self._entries), "")
            if oldest:
                self._delete(oldest)

    def _discard_damaged(self, name: str) -> None:
        logger.warning("%s is damaged, so its tokens will be computed again.", self.path / name)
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
            if entry.key:
                self._index.add(entry.key, name)

    def _forget(self, name: str) -> None:
        with self._lock:
            if entry := self._entries.pop(name, None):
                self.bytes -= entry.size
                if entry.key:
                    self._index.remove(entry.key, name)
