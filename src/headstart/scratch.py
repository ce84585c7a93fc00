"""Temporary folders that do not pile up, even when their process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from headstart.locks import locked

_PREFIX, _LOCK, _FILES = "headstart-", "in-use.lock", "files"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder in TMPDIR. Making one removes those whose process has died."""
    _remove_abandoned()
    with TemporaryDirectory(prefix=_PREFIX) as outer, locked(Path(outer, _LOCK)):
        # Made under the lock, so a folder that has it and is not locked has been abandoned.
        folder = Path(outer, _FILES)
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for outer in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another start is removing it
            if _is_ours(outer):
                with locked(outer / _LOCK, wait=False):
                    shutil.rmtree(outer / _FILES)  # first, so that a kill now loses no track of it
                shutil.rmtree(outer)


def _is_ours(outer: Path) -> bool:
    is_own = outer.lstat().st_uid == os.getuid() and not outer.is_symlink()
    return is_own and {each.name for each in outer.iterdir()} == {_LOCK, _FILES}
