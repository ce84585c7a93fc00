"""Runs the forward pass, and gives each output row its logits or its token."""

from collections.abc import Iterator, Sequence

from headstart.backends.base import Backend, Batch, Draw
from headstart.engine.sequence import SequenceState
from headstart.sampling.params import Logits

Row = Logits | int
Owners = Sequence[tuple[SequenceState, int]]  # of each output row, with its position

# Logits are made for this many rows at a time: 3,000 rows of a 49k vocabulary would take 590 MB.
_LOGITS_ROWS = 48


def run_model(backend: Backend, batch: Batch, owners: Owners) -> Iterator[Row]:
    """A backend that samples gives just the token, for each row whose consumer needs no more."""
    if not (backend.decodes_ahead and len(batch.tokens) == len(batch.seq_lens) == len(owners)):
        backend.step(batch)
        return _output_rows(backend, owners)
    draws = [draw for owner in owners if (draw := _draw(*owner))]
    if len(draws) == len(owners):
        return iter(backend.step_and_decode_ahead(batch, draws))
    backend.step(batch)
    return _logits_then_decode_ahead(backend, batch, owners)


def _logits_then_decode_ahead(backend: Backend, batch: Batch, owners: Owners) -> Iterator[Row]:
    """By the time the caller asks for a row past the last, the consumers have chosen tokens.

    A sequence that has finished holds no pages by then.
    """
    yield from _logits(backend, len(owners))
    if all(len(each.token_ids) == position + 2 and each.pages for each, position in owners):
        backend.decode_ahead(batch, [sequence.token_ids[-1] for sequence, _ in owners])


def _output_rows(backend: Backend, owners: Owners) -> Iterator[Row]:
    """A generator, so that an accelerator is not waited for until a row is needed."""
    draws = [_draw(*owner) for owner in owners] if backend.samples else []
    if any(draws):
        tokens, logits = iter(backend.sample(draws)), _logits(backend, draws.count(None))
        yield from (next(tokens) if draw else next(logits) for draw in draws)
    else:
        yield from _logits(backend, len(owners))


def _draw(sequence: SequenceState, position: int) -> Draw | None:
    if not sequence.has_output:  # so its consumer may not have started, which can fail
        return None
    return sequence.consumer.draw(position + 1 - len(sequence.token_ids))


def _logits(backend: Backend, num_rows: int) -> Iterator[Logits]:
    for first in range(0, num_rows, _LOGITS_ROWS):
        yield from backend.compute_logits(first, min(_LOGITS_ROWS, num_rows - first))
