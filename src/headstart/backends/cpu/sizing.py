"""What a model will run on and how much memory it will take, known before any is taken."""

from functools import cache

from headstart import _native, machine
from headstart.backends.cpu.packing import packed_bytes
from headstart.backends.cpu.policies import native_policy
from headstart.errors import SettingsError
from headstart.model.attention import policy_for
from headstart.model.outliers import fine_enough
from headstart.model.rankers import Floats
from headstart.model.weights import Model
from headstart.settings import Settings

# Models that run alike share their threads, rather than compete for the cores.
_shared_runtime = cache(_native.Runtime)


class Sizing:
    def __init__(
        self, model: Model, settings: Settings, taken: int = 0, bases: Floats | None = None
    ) -> None:
        """`taken` is the memory that other models in this process hold."""
        self._usable, self._taken = machine.usable_memory() - taken, taken
        config, self._kv_tokens = model.config, settings.kv_tokens
        self.isa = _choose_isa(settings.isa)
        self.threads = settings.threads or machine.usable_cores()
        self.runtime = _shared_runtime(self.isa, self.threads)
        self.weight_bytes = packed_bytes(model, settings.dtype)

        self.kv_dtype = settings.kv_dtype or settings.dtype
        dtypes = [fine_enough(self.kv_dtype, layer.coarse_dtypes) for layer in model.layers]
        self.layer_dtypes = dtypes
        self.widened_layers = {i: each for i, each in enumerate(dtypes) if each != self.kv_dtype}
        self.policy = policy_for(settings, config, bases)
        heads, stored = (config.heads, config.kv_heads), [_native.Dtype[d] for d in dtypes]
        self.shape = _native.AttentionShape(
            *heads, config.head_size, stored, native_policy(self.policy)
        )
        self.page_bytes = self.runtime.page_bytes(self.shape)

    def pool_pages(self, context: int) -> int:
        """By default: eight full contexts, or many short ones, in half of the memory left."""
        if self._kv_tokens:
            return pages_for(self._kv_tokens)
        spare = self._usable - self.weight_bytes
        return max(1, min(pages_for(max(8 * context, 65_536)), spare // 2 // self.page_bytes))

    def check_fit(self, pages: int) -> None:
        usable, pool_bytes = self._usable, pages * self.page_bytes
        others = f" beside its other models' {self._taken // 10**6} MB" if self._taken else ""
        if self.weight_bytes + pool_bytes > usable:
            raise SettingsError(
                f"The weights need {self.weight_bytes // 10**6} MB and the K/V pool "
                f"{pool_bytes // 10**6} MB, but this process may use {usable // 10**6} MB{others}. "
                "Choose a smaller model, dtype or kv_tokens."
            )


def pages_for(tokens: int) -> int:
    return -(-tokens // _native.PAGE_TOKENS)


def _choose_isa(wanted: str | None) -> str:
    supported = _native.supported_isas()
    if wanted is not None and wanted not in supported:
        raise SettingsError(
            f"HEADSTART_ISA is {wanted!r}, but this processor runs only {', '.join(supported)}. "
            "Choose one of those, or unset it."
        )
    return wanted or supported[0]
