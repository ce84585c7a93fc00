"""What the engine needs of a backend."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headstart.model.attention import Policy

Ints = NDArray[np.int32]
PageBytes = NDArray[np.uint8]


class Batch(NamedTuple):
    """One step's work: a flat run of tokens from many sequences, without padding."""

    tokens: Ints
    positions: Ints  # for each token
    slots: Ints  # for each token, where its K and V go: page * page_tokens + offset
    row_starts: Ints  # for each sequence, the row of its first token; then the number of rows
    lengths: Ints  # for each sequence, how many tokens it has stored once this step's are
    page_starts: Ints  # for each sequence, where its pages begin in `pages`; then their number
    pages: Ints
    output_rows: Ints  # ascending: the rows whose logits will be asked for
    prompt_lengths: Ints  # for each sequence, the first position that is decoded rather than read


class Backend(Protocol):
    page_tokens: int
    pages: int
    policy: Policy

    def step(self, batch: Batch) -> None:
        """Store the batch's K and V, and keep the hidden states of its output rows.

        Where the policy evicts, a sequence past its prompt is then cut to what the policy keeps.
        """

    def head(self, first: int, count: int) -> NDArray[np.float32]:
        """Logits [count, vocabulary] for a slice of the last step's output rows."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page's K and V, in every layer, over another's."""

    def export_page(self, page: int) -> PageBytes:
        """A copy of a page, which any backend with the same numerics can import."""

    def import_page(self, page: int, content: PageBytes) -> None:
        """Between steps, and from several threads at once."""
