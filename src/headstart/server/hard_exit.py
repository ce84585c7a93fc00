"""Ends the process without waiting for its threads, but still cleans up.

A thread cannot be interrupted, and Python's own exit would wait for it or crash under it. This is
the only use of `atexit._run_exitfuncs`, which is private to CPython and has no public equivalent.
"""

import atexit
import os
import threading
from collections.abc import Callable
from typing import NoReturn

_CLEANUP_TIMEOUT = 2  # with the default grace and shutdown.py's waits, within a container's 30 s


def hard_exit(status: int, cleanup: Callable[[], None]) -> NoReturn:
    def clean_up() -> None:
        try:
            cleanup()
        finally:
            atexit._run_exitfuncs()  # which stop Ray and remove temporary folders

    thread = threading.Thread(target=clean_up, name="headstart-exit")
    thread.start()
    thread.join(_CLEANUP_TIMEOUT)
    os._exit(status)
