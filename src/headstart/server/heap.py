"""Returns freed memory to the system, which glibc's malloc does not do by itself.

malloc keeps an arena for each thread, and shrinks one only from its end. Large requests run on many
threads, so every arena would grow to its own peak and stay there.
"""

import ctypes
import threading
import time

_SECONDS_BETWEEN_TRIMS = 10  # memory that is in steady use has to be faulted in again after each


def start_trimming() -> None:
    """Trim on a thread of its own, since a trim after a large request takes milliseconds."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is None:  # another C library
        return

    def run() -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIMS)
            malloc_trim(ctypes.c_size_t(0))

    threading.Thread(target=run, name="headstart-heap", daemon=True).start()
