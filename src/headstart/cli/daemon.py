"""--start and --stop. As with TorchServe, each user has at most one server started this way."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select
from tempfile import gettempdir
from typing import NoReturn

from headstart.errors import SettingsError
from headstart.locks import locked


@contextmanager
def started(log: Path | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call once the server is ready.

    With a `log`, a child goes on and writes there. This process shows that log until the child is
    ready or has failed, and then exits accordingly. No thread may have been started.
    """
    with ExitStack() as stack:
        try:
            pid_file = stack.enter_context(locked(_pid_path(), wait=False))
        except BlockingIOError:
            raise SettingsError(
                "Headstart is already running. End it with: headstart serve --stop"
            ) from None
        pid_file.truncate(0)
        ready = _detach(log) if log else lambda: None
        pid_file.write(str(os.getpid()).encode())
        pid_file.flush()
        yield ready


def stop() -> None:
    """Only a living server holds the lock, so a stale file's number is never signalled."""
    while True:
        try:
            with locked(_pid_path(), wait=False) as stale:
                stale.truncate(0)
                return print("Headstart is not currently running.")
        except BlockingIOError:
            if pid := _pid_path().read_text():  # or else it is about to be written
                break
            time.sleep(0.05)
    with suppress(ProcessLookupError):
        os.kill(int(pid), signal.SIGTERM)
    with locked(_pid_path()) as stale:
        stale.truncate(0)
        return print("Headstart has stopped.")


def _pid_path() -> Path:
    path = Path(gettempdir(), f".headstart-{os.getuid()}.pid")
    if os.path.lexists(path) and path.lstat().st_uid != os.getuid():
        raise SettingsError(f"{path} belongs to another user. Set TMPDIR to a folder of your own.")
    return path


def _detach(log: Path) -> Callable[[], None]:
    with log.open("ab") as out:
        start, (heard, tell) = out.tell(), os.pipe()
        if child := os.fork():
            os.close(tell)
            _follow(child, heard, log, start)
        os.close(heard)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(out.fileno(), 1)
        os.dup2(out.fileno(), 2)

    def ready() -> None:
        with suppress(BrokenPipeError):
            os.write(tell, b"!")

    return ready


def _follow(child: int, heard: int, log: Path, start: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    with log.open("rb") as lines:
        lines.seek(start)
        settled = False
        while not settled:
            settled = bool(select([heard], [], [], 0.1)[0])
            sys.stderr.buffer.write(lines.read())
            sys.stderr.flush()
    os._exit(0 if os.read(heard, 1) else 1)
