"""What a backend is made from, and what the engine needs of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headstart import machine
from headstart.errors import ModelError
from headstart.model.attention import AttentionPolicy
from headstart.model.calibration import KeyStatistics
from headstart.model.rankers import Floats
from headstart.model.weights import Model
from headstart.settings import Settings

Ints = NDArray[np.int32]
PageBytes = NDArray[np.uint8]

PAGE_TOKENS = 64
MAX_DRAFT_ROWS = 12  # of a stream and its guesses. A longer chunk is computed as a prompt is
NO_WINDOW = 2**30  # more than any context, and safe to add to a position in 32 bits


class BackendConfig(NamedTuple):
    """All that a backend is made from, but for the weights."""

    settings: Settings
    context: int
    reserved_bytes: int = 0  # the memory that other models hold
    bases: Floats | None = None  # Loki's
    observes_keys: bool = False  # for a calibration
    after_rope: bool = False
    rank_info: machine.RankInfo = machine.RankInfo()
    all_reduce: Callable[[Any], None] | None = None  # sums an array over the ranks, in place

    @property
    def threads(self) -> int:
        host_threads = self.settings.threads or machine.usable_cores()
        return max(1, host_threads // self.rank_info.local_tp_size)


class Batch(NamedTuple):
    """One step's work: a flat run of tokens from many sequences, without padding."""

    tokens: Ints
    positions: Ints  # for each token
    slot_mapping: Ints  # for each token, where its K and V go: page * page_tokens + offset
    query_start_loc: Ints  # for each sequence, the row of its first token; then the number of rows
    seq_lens: Ints  # for each sequence, how many tokens it has stored once this step's are
    page_starts: Ints  # for each sequence, where its pages begin in `pages`; then their number
    pages: Ints
    output_rows: Ints  # ascending: the rows whose logits will be asked for
    prompt_lengths: Ints  # for each sequence, the first position that is decoded rather than read

    def for_each_token(self, by_sequence: Ints) -> Ints:
        return by_sequence.repeat(np.diff(self.query_start_loc))


class Ceilings(NamedTuple):
    """The most that the hardware does in a second."""

    operations: float
    bytes_read: float


class Backend(ABC):
    page_tokens = PAGE_TOKENS
    step_tokens = 512  # a longer step gains nothing, and its activations leave the cache
    pads = False  # if so, a chunk that ends on a whole page wastes least

    num_pages: int
    page_bytes: int
    weight_bytes: int
    policy: AttentionPolicy
    processor: str
    kernels: str

    def __init__(self, model: Model, backend_config: BackendConfig) -> None:
        settings = backend_config.settings
        self.name, self.tp_size = settings.backend or "cpu", settings.tensor_parallel
        self.dtype, self.kv_dtype = settings.dtype, settings.kv_dtype or settings.dtype
        self.threads, self.vocab_size = backend_config.threads, model.embed_tokens.shape[0]
        self._keys: KeyStatistics | None = None
        if backend_config.observes_keys:
            self._keys = KeyStatistics(model.config, backend_config.after_rope)

    @property
    def reserved_bytes(self) -> int:
        return self.weight_bytes + self.num_pages * self.page_bytes

    @abstractmethod
    def step(self, batch: Batch) -> None:
        """Store the batch's K and V, and keep the hidden states of its output rows.

        Where the policy evicts, a sequence past its prompt is then cut to what the policy keeps.
        """

    @abstractmethod
    def compute_logits(self, first: int, count: int) -> Floats:
        """Logits [count, vocabulary] for a slice of the last step's output rows."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None:
        """Copy one page's K and V, in every layer, over another's."""

    @abstractmethod
    def export_page(self, page: int) -> PageBytes:
        """A copy of a page, which any backend with the same numerics can import."""

    @abstractmethod
    def import_page(self, page: int, content: PageBytes) -> None:
        """Between steps, and from several threads at once."""

    @abstractmethod
    def numerics(self) -> bytes:
        """Names everything that decides what a page holds. Reads every weight."""

    @abstractmethod
    def measure_ceilings(self) -> Ceilings: ...

    def warm_up(self) -> None:
        """Do now what a first request would wait for. All the ranks do so together."""

    def map_pages(self, count: int) -> None:
        """Have the system provide the memory of the first pages, while they are still empty."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """Have this called, on any thread, with the reason why no further step can succeed."""

    def key_moments(self) -> NDArray[np.float64]:
        assert self._keys, "the job observes no keys"
        return self._keys.moments

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return {}

    def take_stages(self) -> dict[str, float]:
        """Likewise within sparse attention. The first call starts this."""
        return {}


def not_finite(tensor: str, dtype: str | None = None) -> ModelError:
    narrowed = " (in fp16, from 65,520 up)" * (dtype == "fp16")
    return ModelError(
        f"The tensor {tensor} holds NaN or infinity{narrowed}. "
        "Download or export the checkpoint again."
    )


def window_size(window: int | None) -> int:
    """For kernels, which always take one."""
    return min(window or NO_WINDOW, NO_WINDOW)
