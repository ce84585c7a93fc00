"""The `cpu` backend: a step is one native call, with the GIL released."""

import logging
from functools import cache

import numpy as np
from numpy.typing import NDArray

from headstart import _native, machine
from headstart.backends.base import Batch
from headstart.backends.cpu.recorder import Recorder
from headstart.errors import SettingsError
from headstart.model.decoder import decode
from headstart.model.weights import Model
from headstart.progress import progress
from headstart.settings import Settings

logger = logging.getLogger(__name__)

_BYTES_PER_WEIGHT = {"int8": 1, "bf16": 2, "fp16": 2, "fp32": 4}

# Models that run alike share their threads, rather than compete for the cores.
_shared_runtime = cache(_native.Runtime)


class CpuBackend:
    def __init__(self, model: Model, settings: Settings, context: int) -> None:
        config = model.config
        self.isa = _choose_isa(settings.isa)
        self.threads = settings.threads or machine.usable_cores()
        self._vocab_size = config.vocab_size
        self.runtime = runtime = _shared_runtime(self.isa, self.threads)

        shape = _native.AttentionShape(
            config.layers, config.heads, config.kv_heads, config.head_size
        )
        kv_dtype = _native.Dtype[settings.kv_dtype or settings.dtype]
        self.page_tokens = _native.PAGE_TOKENS
        self.page_bytes = runtime.page_bytes(kv_dtype, shape)
        spare = machine.usable_memory() - model.matrix_size * _BYTES_PER_WEIGHT[settings.dtype]
        self.pages = self._count_pages(settings.kv_tokens, context, spare)

        self._plan = _native.Plan(runtime, kv_dtype, shape, self.pages)
        with progress("Packing weights", model.matrix_size) as advance:
            decode(model, Recorder(self._plan, settings.dtype, advance))
        logger.info(
            "%s weights (%d MB) on %d threads with %s kernels; %s K/V for %d tokens (up to %d MB)",
            settings.dtype,
            self.weight_bytes // 10**6,
            self.threads,
            self.isa,
            kv_dtype.name,
            self.pages * self.page_tokens,
            self.pages * self.page_bytes // 10**6,
        )

    @property
    def weight_bytes(self) -> int:
        return self._plan.weight_bytes

    def step(self, batch: Batch) -> None:
        self._plan.step(*batch)

    def head(self, first: int, count: int) -> NDArray[np.float32]:
        padded = self._vocab_size + -self._vocab_size % _native.BLOCK
        logits = np.empty((count, padded), np.float32)
        self._plan.head(first, logits)
        return logits[:, : self._vocab_size]

    def copy_page(self, source: int, target: int) -> None:
        self._plan.copy_page(source, target)

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return self._plan.take_profile()

    def _count_pages(self, kv_tokens: int | None, context: int, spare_bytes: int) -> int:
        # By default: eight full contexts, or many short ones, in half of what the weights leave.
        pages = -(-(kv_tokens or max(8 * context, 65_536)) // self.page_tokens)
        if kv_tokens is None:
            pages = max(1, min(pages, spare_bytes // 2 // self.page_bytes))
        if pages * self.page_bytes > spare_bytes:
            usable = machine.usable_memory()
            raise SettingsError(
                f"The weights need {(usable - spare_bytes) // 10**6} MB and the K/V pool "
                f"{pages * self.page_bytes // 10**6} MB, but this process may use "
                f"{usable // 10**6} MB. Choose a smaller model, dtype or kv_tokens."
            )
        return pages


def _choose_isa(wanted: str | None) -> str:
    supported = _native.supported_isas()
    if wanted is not None and wanted not in supported:
        raise SettingsError(
            f"HEADSTART_ISA is {wanted!r}, but this processor runs only {', '.join(supported)}. "
            "Choose one of those, or unset it."
        )
    return wanted or supported[0]
