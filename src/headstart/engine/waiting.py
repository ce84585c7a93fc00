"""The sequences that wait for a place in the batch, in the order in which they are offered one."""

from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from headstart.engine.sequence import AGE_PER_TOKEN, SequenceState


def priority(sequence: SequenceState, num_tokens: int) -> int:
    """Lowest first: the fewest tokens left to prefill, with aging so that none starves."""
    done = max(sequence.num_computed_tokens, sequence.num_hit_tokens)
    return (num_tokens - done) * AGE_PER_TOKEN - sequence.age


class WaitingQueue:
    """Preempted sequences come first, then new ones by priority, then those of the background.

    A batch job can queue many thousands. So the new ones' priorities are in an array, in order of
    arrival, and no step loops over them in Python.
    """

    def __init__(self) -> None:
        self._preempted: dict[SequenceState, None] = {}
        self._background: dict[SequenceState, None] = {}
        self._new: dict[int, SequenceState] = {}  # by arrival
        self._arrivals: list[int] = []  # for each entry of the array, removed ones included
        self._priorities = np.empty(0)  # infinite once removed

    def __len__(self) -> int:
        return len(self._preempted) + len(self._new) + len(self._background)

    def __contains__(self, sequence: SequenceState) -> bool:
        is_new = self._new.get(sequence.arrival) is sequence
        return is_new or sequence in self._preempted or sequence in self._background

    @property
    def has_foreground(self) -> bool:
        return bool(self._preempted or self._new)

    def add(self, sequence: SequenceState) -> None:
        if sequence.num_older_at_preemption is not None:
            self._preempted[sequence] = None
        elif sequence.background:
            self._background[sequence] = None
        else:
            if len(self._arrivals) == len(self._priorities):
                self._compact()
            self._priorities[len(self._arrivals)] = priority(sequence, sequence.num_prompt_tokens)
            self._arrivals.append(sequence.arrival)
            self._new[sequence.arrival] = sequence

    def remove(self, sequence: SequenceState) -> None:
        self._preempted.pop(sequence, None)
        self._background.pop(sequence, None)
        if self._new.get(sequence.arrival) is sequence:
            del self._new[sequence.arrival]
            self._priorities[bisect_left(self._arrivals, sequence.arrival)] = np.inf
            if 2 * len(self._new) < len(self._arrivals):
                self._compact()

    def age(self, amount: int, *, before: int) -> None:
        """Age the new sequences whose arrival was before this one."""
        self._priorities[: bisect_left(self._arrivals, before)] -= amount

    def in_order(self) -> Iterator[SequenceState]:
        """Each has its `age` brought up to date. The queue must not change meanwhile."""
        yield from sorted(self._preempted, key=attrgetter("arrival"))
        priorities = self._priorities[: len(self._arrivals)]
        for _ in range(len(self._new)):
            index = int(priorities.argmin())
            sequence = self._new[self._arrivals[index]]
            sequence.age += priority(sequence, sequence.num_prompt_tokens) - int(priorities[index])
            yield sequence
            priorities = priorities.copy()  # seldom reached: the first usually fits
            priorities[index] = np.inf
        if self._background:  # which run one at a time
            yield min(self._background, key=attrgetter("arrival"))

    def _compact(self) -> None:
        """Drop the removed entries, and leave room for as many again."""
        priorities = self._priorities[: len(self._arrivals)]
        kept = priorities[priorities < np.inf]
        self._priorities = np.concatenate([kept, np.empty(len(kept) + 16)])
        self._arrivals = list(self._new)
