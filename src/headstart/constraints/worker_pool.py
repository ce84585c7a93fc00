"""Starts the worker processes that check constraints, and gives them jobs. See `worker`."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import NamedTuple

from headstart.constraints.grammars import Grammar
from headstart.constraints.spec import ConstraintSpec
from headstart.errors import EngineError, RequestError

# Processor time, so that a busy machine refuses no more than an idle one. A schema of 3,000
# fields, or 128 tools, takes about a second and 40 MB.
MAX_SECONDS, MAX_BYTES = 10.0, 1 << 30

_POLL_SECONDS = 0.05  # a cancelled job runs this much longer, at most
_MAX_IDLE_BYTES = 64 << 20  # a worker that has grown beyond this is replaced; a new one has 30 MB


class SpecialTokens(NamedTuple):
    """All that a worker needs to know of a vocabulary."""

    vocab_size: int
    spellings: tuple[tuple[int, bytes], ...]
    end_tokens: tuple[int, ...]


class Job(NamedTuple):
    """A constraint for a worker to check, and the limits to check it under."""

    spec: ConstraintSpec
    special_tokens: SpecialTokens
    max_seconds: float
    max_bytes: int


class Reply(NamedTuple):
    """A job's grammar or its refusal, and what the worker logged meanwhile."""

    result: Grammar | RequestError
    log_records: list[logging.LogRecord]
    peak_bytes: int  # the worker's, since it started
    added_bytes: int  # how much this job raised that


class OverLimitError(RequestError):
    """Compiling a constraint took too much time or memory."""


class Worker:
    """One process. It opens no port, and exits when its connection closes."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # The same packages as here. A backtrace would end up in the client's error message.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headstart.constraints.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                start_new_session=True,  # so that Ctrl-C lets running requests finish
            )
        self.close = weakref.finalize(self, _stop, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def check(
        self, spec: ConstraintSpec, special_tokens: SpecialTokens, cancelled: threading.Event
    ) -> tuple[Grammar, int]:
        """The spec's grammar, which compiled within the limits, and roughly the bytes it took."""
        try:
            self._connection.send(Job(spec, special_tokens, MAX_SECONDS, MAX_BYTES))
            while not self._connection.poll(_POLL_SECONDS):
                if cancelled.is_set():
                    self.close()
                    raise CancelledError
            reply: Reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise _error_for(self._process.wait(), spec.param) from None
        if reply.peak_bytes > _MAX_IDLE_BYTES:
            self.close()
        for record in reply.log_records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        if isinstance(reply.result, RequestError):
            raise reply.result
        return reply.result, reply.added_bytes


class WorkerPool:
    """Starts workers as they are needed, and keeps the idle ones."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._lock, self._is_closed = threading.Lock(), False

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.is_alive]
            worker = self._idle.pop() if self._idle else Worker()
        try:
            yield worker
        finally:
            with self._lock:
                if self._is_closed:
                    worker.close()
                else:
                    self._idle.append(worker)

    def close(self) -> None:
        """A worker that is busy ends after its job."""
        self._is_closed = True
        for worker in self._idle:
            worker.close()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _error_for(exit_status: int, param: str) -> Exception:
    limits = {
        -signal.SIGPROF: f"{MAX_SECONDS:g} s of processor time",
        -signal.SIGABRT: f"{MAX_BYTES >> 20} MiB of memory",  # how Rust ends when it has none
    }
    if exit_status not in limits:
        return EngineError(f"The process that compiles constraints ended with {exit_status}.")
    return OverLimitError(
        f"The constraint from {param} cannot be enforced: compiling it takes more than the limit "
        f"of {limits[exit_status]}. Use fewer patterns and alternatives, and smaller counts.",
        param,
    )
