"""Converts a Batch into the tensors that the attention kernels read."""

from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from headstart.backends.base import MAX_DRAFT_ROWS, PAGE_TOKENS, Batch, Ints
from headstart.model.attention import AttentionPolicy


class StepArrays(NamedTuple):
    """A step's inputs on the host. Each row is a decode row, or part of a prefill tile."""

    tokens: Ints
    positions: Ints
    slots: Ints
    tables: Ints  # for each row, where its sequence's pages begin in `pages`
    kv_budget: Ints  # for each row, how many tokens it attends to, or 0 for all
    decode_rows: Ints  # including drafts, and very short prefill chunks
    tiles: Ints  # for each prefill tile, its first row and its number of rows
    pages: Ints  # last, so that the others stay in place whatever its length

    @classmethod
    def of(cls, batch: Batch, policy: AttentionPolicy, tile_rows: int) -> Self:
        kv_budget = np.zeros_like(batch.positions)
        if policy.decodes_sparsely:
            is_decode = batch.positions >= batch.for_each_token(batch.prompt_lengths)
            kv_budget[is_decode] = policy.kv_budget(batch.positions[is_decode] + 1)
        else:
            is_decode = batch.for_each_token(np.diff(batch.query_start_loc)) <= MAX_DRAFT_ROWS
        tiles = []
        for start, stop in pairwise(batch.query_start_loc.tolist()):
            end = stop - int(is_decode[start:stop].sum())  # decode rows come last
            tiles += [(row, min(tile_rows, end - row)) for row in range(start, end, tile_rows)]
        return cls(
            batch.tokens,
            batch.positions,
            batch.slot_mapping,
            batch.for_each_token(batch.page_starts[:-1]),
            kv_budget,
            np.flatnonzero(is_decode).astype(np.int32),
            np.array(tiles[::-1], np.int32).ravel(),  # the longest first, to end together
            batch.pages,
        )

    @classmethod
    def idle(cls, rows: int, spare_page: int) -> Self:
        none = np.empty(0, np.int32)
        return cls(*[none] * len(cls._fields)).padded(rows, spare_page)

    def padded(self, rows: int, spare_page: int) -> Self:
        """Pad a decode-only step to `rows`. Each added row is position 0 of the spare page."""

        def pad(values: Ints, filler: int) -> Ints:
            return np.concatenate([values, np.full(rows - len(values), filler, np.int32)])

        return self._replace(
            tokens=pad(self.tokens, 0),
            positions=pad(self.positions, 0),
            slots=pad(self.slots, spare_page * PAGE_TOKENS),
            tables=pad(self.tables, len(self.pages)),
            kv_budget=pad(self.kv_budget, 1),
            decode_rows=np.arange(rows, dtype=np.int32),
            pages=np.append(self.pages, np.int32(spare_page)),
        )

    def packed(self) -> Tensor:
        """The arrays in one tensor, for a single copy. Each is aligned, or Triton recompiles."""
        gaps = (np.zeros(-len(each) % 4, np.int32) for each in self)
        return torch.from_numpy(
            np.concatenate([x for pair in zip(self, gaps, strict=True) for x in pair])
        )


class Step:
    """A step's inputs on the device: views of `arrays.packed()`. A graph may read only these."""

    def __init__(self, arrays: StepArrays, packed: Tensor, width: int) -> None:
        self.arrays, self.width = arrays, width  # width: an upper bound on the context length
        starts = list(accumulate((len(each) + -len(each) % 4 for each in arrays), initial=0))
        views = [packed[at : at + len(each)] for at, each in zip(starts, arrays, strict=False)]
        self.tokens, self.positions, self.slots, self.tables, self.kv_budget = views[:5]
        self.decode_rows, self.tiles, self.pages = views[5:]
