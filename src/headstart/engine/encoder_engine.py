"""The step loop of an encoder. A text is computed whole, and leaves nothing in a cache."""

import math
from collections import OrderedDict, deque
from dataclasses import replace

from headstart.backends.cpu.encoder import EncoderBackend
from headstart.engine import safety
from headstart.engine.engine import Outputs
from headstart.engine.outputs import Completion
from headstart.engine.sequence import SequenceState
from headstart.engine.stats import EngineStats
from headstart.errors import RequestError
from headstart.model.rankers import Floats

_Submission = OrderedDict[SequenceState, None]  # its waiting texts, in order


class EncoderScheduler:
    """Takes a text from each submission in turn, so that a query never waits for a long list."""

    def __init__(self, backend: EncoderBackend, context: int, max_batch: int) -> None:
        self._backend, self._context, self.max_batch = backend, context, max_batch
        self.waiting: dict[SequenceState, _Submission] = {}
        self._turns = deque[_Submission]()

    def add(self, sequence: SequenceState, previous: SequenceState | None = None) -> None:
        """`previous` is the one that was submitted together with it, just before."""
        safety.check_tokens(sequence.request.prompt_token_ids, self._backend.vocab_size)
        if not 0 < sequence.num_prompt_tokens <= self._context:
            raise RequestError(f"A text must have from 1 to {self._context} tokens.")
        if previous is None:
            self._turns.append(OrderedDict())
        submission = self._turns[-1]
        submission[sequence], self.waiting[sequence] = None, submission

    def remove(self, sequence: SequenceState) -> None:
        if submission := self.waiting.pop(sequence, None):
            del submission[sequence]

    def schedule(self) -> list[SequenceState]:
        """The next batch. Its last text may take it past the backend's `step_tokens`."""
        batch: list[SequenceState] = []
        room = self._backend.step_tokens
        while self._turns and room > 0 and len(batch) < self.max_batch:
            if submission := self._turns.popleft():
                batch.append(sequence := next(iter(submission)))
                self.remove(sequence)
                room -= sequence.num_prompt_tokens
                self._turns.append(submission)
        return batch


class EncoderEngine:
    """Runs texts on an encoder. Like `Engine`, it has no thread of its own."""

    def __init__(self, backend: EncoderBackend, context: int, max_batch: int) -> None:
        self.backend, self.scheduler = backend, EncoderScheduler(backend, context, max_batch)
        self.max_step_seconds = math.inf  # lower while other engines wait
        self._batch: list[SequenceState] = []
        self._running = set[SequenceState]()  # those of the batch that are still wanted

    @property
    def has_work(self) -> bool:
        return bool(self._running or self.scheduler.waiting)

    def step(self) -> Outputs:
        """Work on one batch, until it is done or `max_step_seconds` have passed."""
        if not self._running:
            self._start(self.scheduler.schedule())
        if (hidden := self.backend.advance(self.max_step_seconds)) is None:
            return []
        running, self._running, outputs = self._running, set(), Outputs()
        for sequence, rows in zip(self._batch, hidden, strict=True):
            if sequence in running:
                outputs.append((sequence, _finish(sequence, rows)))
        self._batch = []
        return outputs

    def abort(self, sequence: SequenceState) -> None:
        self.scheduler.remove(sequence)
        self._running.discard(sequence)
        if not self._running:
            self._batch = []

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self._running), waiting=len(self.scheduler.waiting))

    def close(self) -> None:
        """It holds nothing but memory."""

    def _start(self, batch: list[SequenceState]) -> None:
        self._batch, self._running = batch, set(batch)
        for sequence in batch:
            sequence.stopwatch.enter("prefill")
        self.backend.start([(s.request.prompt_token_ids, s.request.task.pair_start) for s in batch])


def _finish(sequence: SequenceState, hidden: Floats) -> Completion | Exception:
    try:
        output = sequence.consumer.consume(sequence, sequence.num_prompt_tokens - 1, hidden)
        assert output, "a pooling task ends at its last token"
    except Exception as error:
        return error
    return replace(output, timings=sequence.stopwatch.read())
