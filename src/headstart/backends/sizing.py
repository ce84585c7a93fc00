"""What a model takes on a backend, computed without allocating any of it."""

from collections.abc import Mapping, Sequence

from headstart.backends.base import PAGE_TOKENS, Backend, BackendConfig
from headstart.backends.groups import LayerGroups
from headstart.backends.memory import Memory, groups_for, state_pages_for
from headstart.model.attention import policy_for
from headstart.model.layers import Model


class Sizing:
    """For one rank. It is apart from the backend, so that `headstart info` need load nothing."""

    processor: str
    kernels: str  # the instruction set, or the library
    matrix_unit: str | None = None  # the one that multiplies the weights, such as "amx"
    memory: Memory
    weight_bytes: int  # of the matrices
    table_bytes: int  # of the embeddings
    adapter_bytes = 0
    step_tokens = Backend.step_tokens
    widened_layers: Mapping[int, str] = {}  # those whose KV has more bits than `kv_dtype`

    def __init__(self, model: Model, backend_config: BackendConfig) -> None:
        self.threads, self.context = backend_config.threads, backend_config.context
        self.kv_dtype = backend_config.settings.stored_kv_dtype
        self.policy = policy_for(backend_config.settings, model, backend_config.bases)

    @property
    def held_bytes(self) -> int:
        """All but the KV cache."""
        return self.weight_bytes + self.table_bytes + self.adapter_bytes

    def tokens_in(self, num_pages: int) -> int:
        """What a pool of that size holds in every layer, beside one recurrent state."""
        return max(1, num_pages // self.groups.total - self.state_pages) * PAGE_TOKENS

    def apply_to(self, backend: Backend) -> None:
        """Give a backend these sizes, before it allocates anything. Raises if they do not fit."""
        self.memory.check_fit(self.held_bytes, self.num_pages * self.page_bytes)
        backend.processor, backend.on_accelerator = self.processor, self.memory.is_device
        backend.kernels, backend.matrix_unit = self.kernels, self.matrix_unit
        backend.policy = self.policy
        backend.weight_bytes, backend.adapter_bytes = self.weight_bytes, self.adapter_bytes
        backend.groups, backend.state_pages = self.groups, self.state_pages
        backend.num_pages, backend.page_bytes = self.num_pages, self.page_bytes
        backend.step_tokens = self.step_tokens

    def _size_pool(
        self,
        model: Model,
        backend_config: BackendConfig,
        cache_bytes: Sequence[int],
        *,
        slides: bool = True,
    ) -> None:
        """`cache_bytes` is a page of each cache. With `slides`, sliding layers free their pages."""
        self.groups = LayerGroups()
        if slides:
            self.groups = groups_for(model, backend_config, cache_bytes, self.step_tokens)
        self.page_bytes, groups = self.groups.page_bytes(cache_bytes), self.groups.total
        self.state_pages = state_pages_for(model, self.page_bytes)
        self.num_pages = groups * self.memory.pool_pages(
            backend_config, self.held_bytes, groups * self.page_bytes, self.state_pages
        )
