"""--start and --stop. As with TorchServe, each user has at most one server started this way."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select
from typing import TYPE_CHECKING, BinaryIO, NoReturn

from headstart.errors import SettingsError
from headstart.locks import locked

if TYPE_CHECKING:
    from headstart.server.logs import LogFile

_VARIABLE = "HEADSTART_PID_FILE"
# Not TMPDIR or HOME, which differ between a user's shells, cron jobs and services.
_PID_FOLDER = "/tmp"
_PIPE_BYTES = 1 << 20  # at least what a pipe holds, so that one read empties it


@contextmanager
def started(log: "LogFile | None") -> Iterator[Callable[[], None]]:
    """Hold the pid file, and yield a function to call once the server is ready.

    With a `log`, fork: the child becomes the server, and its output goes to the log. The parent
    shows that output until the child is ready or has failed, and then exits with 0 or 1. Call it
    before any thread has been started.
    """
    path = _pid_path()
    with ExitStack() as stack:
        try:
            pid_file = stack.enter_context(locked(path, wait=False, mode=0o600))
            pid_file.truncate(0)
            ready = _detach(log, pid_file) if log else lambda: None
            os.write(pid_file.fileno(), str(os.getpid()).encode())
        except BlockingIOError:
            raise SettingsError(
                "Headstart is already running. End it with: headstart serve --stop"
            ) from None
        except OSError as error:
            raise _unusable(path, error.strerror) from None
        yield ready


def stop() -> None:
    path = _pid_path()
    try:
        if not (pid := _running_pid(path)):
            return print("Headstart is not currently running.")
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        with locked(path, mode=0o600) as stale:
            stale.truncate(0)
    except OSError as error:
        raise _unusable(path, error.strerror) from None
    return print("Headstart has stopped.")


def _running_pid(path: Path) -> int | None:
    """The server's pid. Only a running one holds the lock, so a stale pid is never returned."""
    while path.exists():
        try:
            with locked(path, wait=False, mode=0o600) as stale:
                stale.truncate(0)
                return None
        except BlockingIOError:
            if pid := path.read_text():  # or else it is about to be written
                return int(pid)
            time.sleep(0.05)
    return None


def _pid_path() -> Path:
    path = Path(os.environ.get(_VARIABLE) or f"{_PID_FOLDER}/.headstart-{os.getuid()}.pid")
    if os.path.lexists(path) and path.lstat().st_uid != os.getuid():
        raise _unusable(path, "It belongs to another user")
    return path


def _unusable(path: Path, cause: str | None) -> SettingsError:
    return SettingsError(
        f"Cannot use the pid file {path}: {cause}. Set {_VARIABLE} to another file, the same for "
        "--start and --stop."
    )


def _detach(log: "LogFile", pid_file: BinaryIO) -> Callable[[], None]:
    """Fork, and return only in the child, which becomes the server.

    Its output goes through a pipe. So the log file can be rotated while the server's own children
    write, and the cause of a failed start is shown even if the file cannot be written.
    """
    (output, output_writer), (ready_reader, ready_writer) = os.pipe(), os.pipe()
    if server := os.fork():
        pid_file.close()
        os.close(output_writer)
        os.close(ready_writer)
        _relay_start(server, ready_reader, output, log)
        _write_log(output, log)
    log.close()
    os.close(output)
    os.close(ready_reader)
    _leave_terminal(output_writer)

    def ready() -> None:
        try:
            os.write(ready_writer, b"!")
        except BrokenPipeError:  # --start was killed, so nothing would write the log
            sys.exit(1)

    return ready


def _relay_start(server: int, ready_reader: int, output: int, log: "LogFile") -> None:
    """Show and log the server's output. Return once it is ready, or exit if it ends first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(server, signal.SIGTERM))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    while True:
        has_started_or_failed = ready_reader in select([ready_reader, output], [], [])[0]
        if select([output], [], [], 0)[0]:
            text = os.read(output, _PIPE_BYTES)
            with suppress(OSError):  # the terminal has gone
                os.write(2, text)
            log.append(text)
        if has_started_or_failed:
            break
    if not os.read(ready_reader, 1):
        if (code := os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])) < 0:
            cause = signal.strsignal(-code)
            print(f"Error: A signal ended the server as it started: {cause}.", file=sys.stderr)
        os._exit(1)


def _write_log(output: int, log: "LogFile") -> NoReturn:
    """Exit, and leave a child behind that writes the log until the server has ended."""
    for number in (signal.SIGINT, signal.SIGTERM):  # it has to outlive the server's last lines
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():
        _leave_terminal(os.open(os.devnull, os.O_WRONLY))
        while text := os.read(output, _PIPE_BYTES):
            log.append(text)
    os._exit(0)


def _leave_terminal(output: int) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
