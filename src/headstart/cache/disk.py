"""The disk tier: pages are written in the background, and read on all cores at once."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, Queue

from headstart import machine
from headstart.backends.base import PageBytes
from headstart.cache.addresses import Address
from headstart.cache.folder import Folder

logger = logging.getLogger(__name__)

# Pages that a slow disk has no time for are not kept, rather than fill the memory. An accelerator
# computes a long prompt in one step, so more may wait if the pages are large and memory allows.
_MOST_BACKLOG_BYTES, _PAGES_OF_A_STEP, _MOST_SHARE_OF_MEMORY = 256 * 2**20, 64, 1 / 16
_SECONDS_AFTER_FAILURE = 5.0
_SECONDS_BETWEEN_SCANS = 0.5
_SCANNING_SHARE = 0.02  # of the time, however many files there are


class DiskTier:
    def __init__(self, folder: Folder, numerics: bytes, readers: int) -> None:
        """`numerics` names the weights and all else that decides a page's bits."""
        self._folder, self.numerics, self.readers = folder, numerics, readers
        self.find, self.most_pages = folder.find, folder.most_pages
        self._reading = ThreadPoolExecutor(readers, "headstart-disk-reader")
        self._jobs: Queue[tuple[Address, PageBytes | None] | None] = Queue()  # None: stop
        self._unwritten: set[Address] = set()
        step_bytes = _PAGES_OF_A_STEP * folder.page_bytes
        allowed = min(step_bytes, _MOST_SHARE_OF_MEMORY * machine.usable_memory())
        self._most_backlog = max(_MOST_BACKLOG_BYTES, allowed)
        self._failed_at: float | None = None
        self._writer = threading.Thread(target=self._run, name="headstart-disk-writer", daemon=True)
        self._writer.start()

    @property
    def stored_bytes(self) -> int:
        return self._folder.bytes

    def read(self, pages: Sequence[tuple[Address, Callable[[PageBytes], None]]]) -> list[bool]:
        """Give each page to its function, unless it turns out to be gone or damaged.

        The readers call those too: to touch new memory can take longer than to read and check it.
        """

        def load(address: Address, take: Callable[[PageBytes], None]) -> bool:
            if (content := self._folder.read(address)) is not None:
                take(content)
            return content is not None

        try:
            jobs = [self._reading.submit(load, *page) for page in pages]
        except RuntimeError:  # executors close when the main thread ends, though others may go on
            return [load(*page) for page in pages]
        return [job.result() for job in jobs]

    def keep(self, address: Address, export: Callable[[], PageBytes]) -> None:
        """Have a page written or, if it is there already, marked as used."""
        if address in self._unwritten or self._folder.use(address):
            self._jobs.put((address, None))
        elif self._has_room():
            self._unwritten.add(address)
            self._jobs.put((address, export()))

    def flush(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        """Writes what is waiting first."""
        self._jobs.put(None)
        self._writer.join()
        self._reading.shutdown()

    def _has_room(self) -> bool:
        if self._failed_at and time.monotonic() - self._failed_at < _SECONDS_AFTER_FAILURE:
            return False
        return len(self._unwritten) * self._folder.page_bytes < self._most_backlog

    def _run(self) -> None:
        next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS
        while True:
            with suppress(Empty):
                if (job := self._jobs.get(timeout=max(0, next_scan - time.monotonic()))) is None:
                    return
                self._store(*job)
                self._jobs.task_done()
            if (start := time.monotonic()) >= next_scan:
                self._folder.rescan()
                pause = (time.monotonic() - start) / _SCANNING_SHARE
                next_scan = start + max(_SECONDS_BETWEEN_SCANS, pause)

    def _store(self, address: Address, page: PageBytes | None) -> None:
        try:
            if page is not None:
                self._folder.write(address, page)
                self._failed_at = None
        except OSError as error:
            if self._failed_at is None:
                logger.warning(
                    "Cannot write to %s (%s). Until that is mended, or cache_size is lowered to "
                    "fit the disk, new prompts are cached in memory only.",
                    self._folder.path,
                    error.strerror,
                )
            self._failed_at = time.monotonic()
        self._folder.touch(address)
        self._unwritten.discard(address)
