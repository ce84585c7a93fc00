"""The state of the server process: starting, serving, stopping or failed.

A signal only changes the state, and the HTTP thread acts on it. A handler that raised would do so
wherever the main thread happened to be, where a library could swallow the exception or deadlock.
"""

import os
import signal
from contextlib import suppress
from enum import Enum, auto

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class State(Enum):
    STARTING = auto()
    SERVING = auto()
    STOPPING = auto()
    FAILED = auto()


class Lifecycle:
    """Flags that are set once and never cleared, so no thread or signal handler needs a lock."""

    def __init__(self) -> None:
        self.is_loaded = self.is_signalled = self.has_failed = False
        self.skips_grace = False  # after a second Ctrl-C
        self._num_signals = 0

    @property
    def state(self) -> State:
        if self.has_failed:
            return State.FAILED
        if self.is_signalled:
            return State.STOPPING
        return State.SERVING if self.is_loaded else State.STARTING

    @property
    def is_ending(self) -> bool:
        return self.state in (State.STOPPING, State.FAILED)

    def handle_signals(self) -> None:
        """Take over SIGINT and SIGTERM. Call it on the main thread."""
        self._wakeups, write_end = os.pipe()
        for end in (self._wakeups, write_end):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)

    def poll_signals(self) -> None:
        """Notice a signal whose handler has not run.

        Python runs no handler while the main thread is in a long native call, and Ray swaps in its
        own while it starts. The signal's number reaches the wakeup pipe in both cases.
        """
        with suppress(BlockingIOError):
            if _STOP_SIGNALS.intersection(os.read(self._wakeups, 4096)):
                self.is_signalled = True

    def _on_signal(self, number: int, _: object) -> None:
        self._num_signals += 1
        self.is_signalled = True
        if number == signal.SIGINT and (self._num_signals > 1 or self.has_failed):
            self.skips_grace = True


lifecycle = Lifecycle()  # one for the process, as its signal handlers are
