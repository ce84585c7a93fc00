"""Returning a prompt's raw logits, and the base of the tasks that generate nothing."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headstart.cache.hashes import Tenant
from headstart.engine.outputs import Completion
from headstart.engine.request import Consumer, Request, Task
from headstart.engine.sequence import SequenceState
from headstart.errors import RequestError
from headstart.processing.renderer import Prompt, Renderer, integers
from headstart.sampling.logprobs import likeliest
from headstart.sampling.params import Logits
from headstart.text.conversation import Conversation


class RowsTask(Task, Consumer):
    """Reduces the logits at some positions of a prompt, and gives each result to `on_row`.

    It keeps no state, so it is its own consumer. The request has to end at the last position.
    """

    def __init__(self, positions: Collection[int]) -> None:
        self.first_logits_pos, self._last = min(positions), max(positions)
        self.skipped_positions = set(range(self.first_logits_pos, self._last)) - set(positions)

    @abstractmethod
    def reduce(self, position: int, logits: Logits) -> Any:
        """What the caller needs of one row. This runs where the logits are, as on a replica."""

    def start(self, request: Request) -> Consumer:
        return self

    def consume(self, sequence: SequenceState, position: int, logits: Logits) -> Completion | None:
        if on_row := sequence.request.on_row:
            on_row(position, self.reduce(position, logits))
        if position < self._last:
            return None
        return Completion(
            text="",
            token_ids=[],
            finish_reason="length",
            prompt_tokens=sequence.num_prompt_tokens,
            cached_tokens=sequence.num_cached_tokens,
        )


class LogitsTask(RowsTask):
    """Each row's logits of some `columns`, or its `top` largest, together with their token ids."""

    def __init__(
        self,
        positions: Collection[int],
        columns: slice | NDArray[np.intp] = slice(None),
        top: int | None = None,
    ) -> None:
        super().__init__(positions)
        self._columns, self._top = columns, top

    def reduce(self, position: int, logits: Logits) -> tuple[Any, Logits]:
        likeliest(logits)  # raises if they are broken
        columns = self._columns
        if self._top:
            best = np.argpartition(logits, -self._top)[-self._top :]
            columns = best[np.lexsort((best, -logits[best]))]
        return columns, logits[columns]


class PromptLogits:
    """Once its request has run, `logits` has a row for each of `positions` (default: all).

    The columns are the whole vocabulary, or `token_ids`, or each row's `top` largest. In the last
    case, `top_ids` names them.
    """

    def __init__(
        self,
        renderer: Renderer,
        prompt: Prompt | Conversation,
        tenant: Tenant,
        positions: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        top: int | None = None,
    ) -> None:
        self._tenant, self._top = tenant, top
        self.tokens = renderer.encode(prompt, must_fit=True)
        renderer.check_fit(self.tokens)
        self.positions = _counted_from_start(positions, len(self.tokens))
        self._columns: slice | NDArray[np.intp] = slice(None)
        width = top or renderer.vocab_size
        if token_ids is not None:
            self._columns = np.array(renderer.token_ids(token_ids, "token_ids"), np.intp)
            width = len(self._columns)
        if top and (token_ids is not None or top > renderer.vocab_size):
            raise RequestError(
                f"top must be at most {renderer.vocab_size}, and cannot go with token_ids.", "top"
            )
        self.shape = len(self.positions), width
        self._rows: dict[int, list[int]] = {}  # a position may be asked for twice
        for row, position in enumerate(self.positions):
            self._rows.setdefault(position, []).append(row)

    def request(self) -> Request:
        """Allocates the result, so a caller with a limit checks `shape` first."""
        self.logits = np.empty(self.shape, np.float32)
        self.top_ids = np.empty(self.shape if self._top else 0, np.int32)
        task = LogitsTask(self._rows, self._columns, self._top)
        return Request(self.tokens[: max(self._rows) + 1], task, self._tenant, on_row=self._store)

    def _store(self, position: int, found: tuple[Any, Logits]) -> None:
        rows, (columns, logits) = self._rows[position], found
        self.logits[rows] = logits
        if self._top:
            self.top_ids[rows] = columns


def _counted_from_start(positions: Iterable[int] | None, length: int) -> list[int]:
    if positions is None:
        return list(range(length))
    given = integers(positions, "positions", "a list of integers")
    if not given or not all(-length <= position < length for position in given):
        raise RequestError(
            f"The prompt has {length} tokens. Give one or more positions from {-length} to "
            f"{length - 1}.",
            "positions",
        )
    return [position % length for position in given]
