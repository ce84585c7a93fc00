"""Compiles one model's constraints on a few threads of their own, and caches the results."""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from llguidance import LLTokenizer, TokenizerWrapper

from headstart import machine
from headstart.constraints.constraint import Constraint
from headstart.constraints.matching import CompiledGrammar, compile_grammar
from headstart.constraints.spec import ConstraintSpec
from headstart.constraints.vocabulary import Vocabulary
from headstart.constraints.worker_pool import OverLimitError, WorkerPool
from headstart.errors import RequestError
from headstart.text.tokenizer import Tokenizer

Wait = Callable[[Future[CompiledGrammar]], CompiledGrammar]

_MAX_CACHED_GRAMMARS, _MAX_CACHED_BYTES = 64, 512 << 20
_MIN_WORKERS, _MAX_WORKERS, _CORES_PER_WORKER = 2, 4, 4


@dataclass
class _Entry:
    """A grammar that is compiled, or on its way. It is cancelled when its last waiter leaves."""

    future: Future[CompiledGrammar] = field(init=False)
    cancelled: threading.Event = field(default_factory=threading.Event)
    num_waiters: int = 0
    num_bytes: int = 0

    @property
    def is_worth_keeping(self) -> bool:
        """A refusal that took long is kept too, since a client is likely to try again."""
        return self.future.done() and isinstance(self.future.exception(), OverLimitError | None)


class Compiler:
    """Any thread may use it. Requests for the same constraint share one compilation."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: tuple[Vocabulary, LLTokenizer] | None = None
        self._entries: dict[ConstraintSpec, _Entry] = {}  # the least recently used first
        self._entries_lock, self._vocabulary_lock = threading.Lock(), threading.Lock()
        count = min(max(machine.usable_cores() // _CORES_PER_WORKER, _MIN_WORKERS), _MAX_WORKERS)
        self._threads, self._workers = ThreadPoolExecutor(count, "headstart-compile"), WorkerPool()

    def compile(
        self, spec: ConstraintSpec, *, ends_with_line: bool = False, wait: Wait = Future.result
    ) -> Callable[[], Constraint]:
        """Returns a cheap function that makes the constraint of one output.

        `wait` is called unless the grammar is cached. It may raise, to give up.
        """
        entry = self._join(spec)
        try:
            compiled = entry.future.result() if entry.future.done() else wait(entry.future)
        except RequestError as error:
            raise copy.copy(error) from None  # each caller may reword its own
        finally:
            self._leave(spec, entry)
        vocabulary, _ = self._get_vocabulary()
        return partial(Constraint, compiled, vocabulary, ends_with_line=ends_with_line)

    def close(self) -> None:
        self._workers.close()

    def _join(self, spec: ConstraintSpec) -> _Entry:
        with self._entries_lock:
            if (entry := self._entries.pop(spec, None)) is None:
                entry = _Entry()
                entry.future = self._threads.submit(self._compile, spec, entry)
            self._entries[spec] = entry
            entry.num_waiters += 1
            return entry

    def _leave(self, spec: ConstraintSpec, entry: _Entry) -> None:
        with self._entries_lock:
            entry.num_waiters -= 1
            if not entry.num_waiters and not entry.is_worth_keeping:
                del self._entries[spec]
                entry.cancelled.set()
                entry.future.cancel()
            self._evict()

    def _evict(self) -> None:
        """The latest grammar stays whatever its size, since a call's next prompt needs it."""
        cached = [spec for spec, entry in self._entries.items() if not entry.num_waiters]
        num_bytes = sum(self._entries[spec].num_bytes for spec in cached)
        while len(cached) > (1 if num_bytes > _MAX_CACHED_BYTES else _MAX_CACHED_GRAMMARS):
            num_bytes -= self._entries.pop(cached.pop(0)).num_bytes

    def _compile(self, spec: ConstraintSpec, entry: _Entry) -> CompiledGrammar:
        with self._workers.borrow() as worker:
            vocabulary, tokenizer = self._get_vocabulary()  # built while the first worker starts
            grammar, entry.num_bytes = worker.check(
                spec, vocabulary.special_tokens, entry.cancelled
            )
        return compile_grammar(grammar, tokenizer)

    def _get_vocabulary(self) -> tuple[Vocabulary, LLTokenizer]:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                ours = Vocabulary(self._tokenizer, self._vocab_size)
                theirs = LLTokenizer(TokenizerWrapper(ours), eos_token=ours.end_tokens)
                self._vocabulary = ours, theirs
            return self._vocabulary
