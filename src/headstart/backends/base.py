"""The interface between the engine and a backend."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headstart import machine
from headstart.backends.groups import LayerGroups
from headstart.errors import ModelError
from headstart.model.attention import AttentionPolicy
from headstart.model.calibration import KeyStatistics
from headstart.model.layers import Model
from headstart.model.lora.adapter import Adapter
from headstart.model.rankers import Floats
from headstart.settings import Settings

Ints = NDArray[np.int32]
PageBytes = NDArray[np.uint8]

_NONE: Ints = np.empty(0, np.int32)

PAGE_TOKENS = 64
MAX_DRAFT_ROWS = 12  # a decode token plus its draft. A longer chunk takes the prefill path
NO_WINDOW = 2**30  # more than any context, and safe to add to a position in 32 bits
NOT_FINITE = -1  # in place of a token, if its row's largest logit is NaN or infinite


class BackendConfig(NamedTuple):
    """Everything that a backend is built from, except the weights."""

    settings: Settings
    context: int
    reserved_bytes: int = 0  # the memory that other models hold
    bases: Floats | None = None  # Loki's projections
    observes_keys: bool = False  # collect KeyStatistics, for a calibration
    after_rope: bool = False  # of the keys after RoPE, rather than before
    is_draft: bool = False  # a draft model's KV cache is small, and its sliding layers free nothing
    rank_info: machine.RankInfo = machine.RankInfo()
    all_reduce: Callable[[Any], None] | None = None  # sums an array over the ranks, in place
    adapters: Sequence[Adapter] = ()  # to keep beside the weights. Their numbers start at 1

    @property
    def threads(self) -> int:
        host_threads = self.settings.threads or machine.usable_cores()
        return max(1, host_threads // self.rank_info.local_tp_size)


class Batch(NamedTuple):
    """One step's input: the new tokens of many sequences, concatenated without padding.

    A sequence that goes on from a snapshot computes KV that its pages hold already. Others may read
    or rewrite those slots in the same step, so storing a token must touch no other slot.

    With several groups of layers, `slot_mapping`, `page_starts`, `pages` and `first_pages` have all
    that is the first group's, then all that is the second's, and so on.
    """

    tokens: Ints
    positions: Ints  # for each token
    slot_mapping: Ints  # for each token, where its K and V go: page * page_tokens + offset
    query_start_loc: Ints  # for each sequence, the row of its first token; then the number of rows
    seq_lens: Ints  # for each sequence, its tokens in the KV cache, including this step's
    page_starts: Ints  # for each sequence, where its pages begin in `pages`; then their number
    pages: Ints  # the sequences' page tables, concatenated
    output_rows: Ints  # ascending: the rows whose logits will be asked for
    prompt_lengths: Ints  # for each sequence, the position at which prefill ends and decode begins
    # The recurrent states that the step writes. The first are the sequences' own, which it also
    # reads. Any others are snapshots, for the prefix cache.
    states: Ints = _NONE  # their pages, concatenated
    state_rows: Ints = _NONE  # for each, the row after which it is written
    # For each page table, how many pages before it have slid out of the window. Empty without one.
    first_pages: Ints = _NONE
    adapters: Ints = _NONE  # for each sequence, the number of its adapter, or 0 for none

    @classmethod
    def of_sequence(
        cls, tokens: Sequence[int], start: int, pages: Sequence[int], page_tokens: int
    ) -> Self:
        """One sequence that decodes from position `start`, with logits for its last token."""
        positions = range(start, start + len(tokens))
        fields = {
            "tokens": tokens,
            "positions": positions,
            "slot_mapping": [
                pages[i // page_tokens] * page_tokens + i % page_tokens for i in positions
            ],
            "query_start_loc": [0, len(tokens)],
            "seq_lens": [positions.stop],
            "page_starts": [0, len(pages)],
            "pages": pages,
            "output_rows": [len(tokens) - 1],
            "prompt_lengths": [0],
            "adapters": [0],
        }
        return cls(**{name: np.array(each, np.int32) for name, each in fields.items()})

    def for_each_token(self, by_sequence: Ints) -> Ints:
        """Repeat each sequence's value for each of its tokens."""
        return by_sequence.repeat(np.diff(self.query_start_loc))


class Draw(NamedTuple):
    """How to sample one row's token. The defaults take the likeliest."""

    temperature: float = 0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # from the request's own random stream

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


class Ceilings(NamedTuple):
    """The hardware's measured roofline: peak compute and memory bandwidth, per second."""

    operations: float
    bytes_read: float


class Traffic(NamedTuple):
    """How much of the weights and of the KV cache a step reads. The defaults mean all."""

    windows: tuple[tuple[int, float], ...] = ((NO_WINDOW, 1.0),)  # each with its share of layers
    expert_share: float = 0  # of the weights
    expert_chance: float = 1  # that a token passes a given expert

    @classmethod
    def of(cls, model: Model) -> Self:
        sizes = Counter(window_size(each.scoring.window) for each in model.attentions)
        windows = tuple((size, count / sizes.total()) for size, count in sizes.items())
        if not (unused := 1 - model.active_size / model.matrix_size):
            return cls(windows)
        chance = model.config.experts_per_token / model.config.experts
        return cls(windows, unused / (1 - chance), chance)

    def weights_read(self, tokens: float) -> float:
        """As a share of them all, if the router spreads the tokens evenly."""
        return float(1 - self.expert_share * (1 - self.expert_chance) ** max(1, tokens))

    def keys_seen(self, position: float) -> float:
        """By a token at this position, in the mean layer."""
        if self.windows[0] == (NO_WINDOW, 1.0):  # each step asks twice for each sequence
            return position
        return sum(share * min(size, position) for size, share in self.windows)


class Backend(ABC):
    """A loaded model and its paged KV cache. The engine decides what each page holds."""

    page_tokens = PAGE_TOKENS
    step_tokens = 512  # the most in a step: with more, activations spill out of the CPU's cache
    pads = False  # pads to fixed shapes, so chunks should end on a page boundary
    samples = False  # it has `sample`, which spares copying logits to the host
    decodes_ahead = False  # it has `decode_ahead` and `step_and_decode_ahead`
    on_accelerator = False

    groups = LayerGroups()  # of layers. A page holds one group's K and V
    state_pages = 0  # how many pages a sequence's recurrent state takes
    adapter_bytes = 0
    num_pages: int
    page_bytes: int
    weight_bytes: int
    policy: AttentionPolicy
    processor: str
    kernels: str  # the instruction set, or the library
    matrix_unit: str | None = None  # the one that multiplies the weights, such as "amx"

    def __init__(self, model: Model, backend_config: BackendConfig) -> None:
        settings = backend_config.settings
        self.name, self.tp_size = settings.backend or "cpu", settings.tensor_parallel
        self.dtype, self.kv_dtype = settings.dtype, settings.stored_kv_dtype
        self.threads, self.vocab_size = backend_config.threads, model.embed_tokens.shape[0]
        self.context, self.traffic = backend_config.context, Traffic.of(model)
        self._keys: KeyStatistics | None = None
        if backend_config.observes_keys:
            self._keys = KeyStatistics(model.config, backend_config.after_rope)

    @property
    def reserved_bytes(self) -> int:
        return self.weight_bytes + self.adapter_bytes + self.num_pages * self.page_bytes

    @property
    def kv_tokens(self) -> int:
        """How many tokens the pool can hold in every layer."""
        return (self.num_pages - self.state_pages) // self.groups.total * self.page_tokens

    @property
    def max_tokens(self) -> int:
        """The longest sequence that the pool can hold."""
        return self.groups.max_length(self.num_pages - self.state_pages) * self.page_tokens

    @abstractmethod
    def step(self, batch: Batch) -> None:
        """Run the forward pass: write the batch's KV, and hold its output rows' hidden states.

        If the policy evicts, each sequence that has finished prefill is then cut to its KV budget.
        """

    @abstractmethod
    def compute_logits(self, first: int, count: int) -> Floats:
        """Logits [count, vocabulary] for a slice of the last step's output rows."""

    def sample(self, draws: Sequence[Draw | None]) -> list[int]:
        """A token for each output row that has a draw. `compute_logits` then has the other rows."""
        raise NotImplementedError

    def decode_ahead(self, batch: Batch, tokens: Sequence[int]) -> None:
        """Begin the step that most likely follows `batch`, while the caller handles these tokens.

        `batch` was the last step, and had one token for each sequence. Its logits are then gone.
        """
        raise NotImplementedError

    def step_and_decode_ahead(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        """`step`, `sample` and `decode_ahead`, with no Python between the last two."""
        raise NotImplementedError

    def is_decoding_ahead(self) -> bool:
        """Whether such a step is under way, so that the calling thread may do without its core."""
        return False

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None:
        """Copy one page's K and V over another's."""

    @abstractmethod
    def export_page(self, page: int) -> PageBytes:
        """A copy of a page, which any backend with the same numerics can import."""

    @abstractmethod
    def import_page(self, page: int, content: PageBytes) -> None:
        """Overwrite a page. Called only between steps, but from several threads at once."""

    @abstractmethod
    def numerics(self) -> bytes:
        """The numerics id: a hash of everything that decides a page's bits. Reads every weight.

        The disk cache names pages by it, so a page is reused only where it would be the same.
        """

    @abstractmethod
    def measure_ceilings(self) -> Ceilings: ...

    def warm_up(self) -> None:
        """Compile or capture now, so that the first request does not wait. Every rank calls it."""

    def map_pages(self, count: int) -> None:
        """Pre-fault the memory of the first `count` pages, which must still be unused."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """Register a callback for a fatal failure. It gets the reason, on any thread."""

    def key_moments(self) -> NDArray[np.float64]:
        assert self._keys, "observes_keys is off"
        return self._keys.moments

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return {}

    def take_stages(self) -> dict[str, float]:
        """Seconds in each stage of sparse attention since the last call. Off until the first."""
        return {}


def not_finite(tensor: str, dtype: str | None = None) -> ModelError:
    narrowed = " (in fp16, from 65,520 up)" * (dtype == "fp16")
    return ModelError(
        f"The tensor {tensor} holds NaN or infinity{narrowed}. "
        "Download or export the checkpoint again."
    )


def window_size(window: int | None) -> int:
    """The window as kernels take it, with NO_WINDOW for full attention."""
    return min(window or NO_WINDOW, NO_WINDOW)
