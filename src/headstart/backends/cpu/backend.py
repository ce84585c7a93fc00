"""The `cpu` backend: a step is one native call, with the GIL released."""

import logging
import mmap
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headstart import _native
from headstart.backends.base import Batch, PageBytes
from headstart.backends.cpu.numerics import numerics_id
from headstart.backends.cpu.packing import pack_together
from headstart.backends.cpu.policies import keep_counts
from headstart.backends.cpu.recorder import Observer, Recorder
from headstart.backends.cpu.sizing import Sizing
from headstart.model.decoder import decode
from headstart.model.rankers import Floats
from headstart.model.weights import Model
from headstart.settings import Settings

logger = logging.getLogger(__name__)


class CpuBackend:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        context: int,
        taken: int,
        *,
        bases: Floats | None = None,
        observe: Observer | None = None,
    ) -> None:
        """`bases` are Loki's."""
        sizing = Sizing(model, settings, taken, bases)
        self.policy = sizing.policy
        self.isa, self.threads, self.runtime = sizing.isa, sizing.threads, sizing.runtime
        self.dtype, self.kv_dtype = settings.dtype, sizing.kv_dtype
        self.weight_bytes, self.page_bytes = sizing.weight_bytes, sizing.page_bytes
        self.pages, self.page_tokens = sizing.pool_pages(context), _native.PAGE_TOKENS
        self.reserved_bytes = self.weight_bytes + self.pages * self.page_bytes
        self._vocab_size = model.config.vocab_size
        sizing.check_fit(self.pages)

        self._plan = _native.Plan(self.runtime, sizing.shape, self.pages)
        self._store = self._plan.pages().reshape(self.pages, self.page_bytes)
        matrices = pack_together(self.runtime, model, settings.dtype)
        decode(model, Recorder(self._plan, self.runtime, matrices, self.policy, observe))
        # Reads every weight, so it is left until a disk cache asks.
        self.numerics = partial(numerics_id, model, matrices, sizing)
        logger.info(
            "%s weights (%d MB) on %d threads with %s kernels; %s K/V for %d tokens (up to %d MB)",
            settings.dtype,
            self.weight_bytes // 10**6,
            self.threads,
            self.isa,
            sizing.kv_dtype,
            self.pages * self.page_tokens,
            self.pages * self.page_bytes // 10**6,
        )
        if sizing.widened_layers:
            layers = ", ".join(
                f"{index} ({dtype})" for index, dtype in sizing.widened_layers.items()
            )
            logger.info("These layers' keys have outliers, and keep more bits: %s", layers)

    def step(self, batch: Batch) -> None:
        self._plan.step(*batch[:-1], keep_counts(self.policy, batch))

    def head(self, first: int, count: int) -> NDArray[np.float32]:
        padded = self._vocab_size + -self._vocab_size % _native.BLOCK
        logits = np.empty((count, padded), np.float32)
        self._plan.head(first, logits)
        return logits[:, : self._vocab_size]

    def copy_page(self, source: int, target: int) -> None:
        self._store[target] = self._store[source]

    def export_page(self, page: int) -> PageBytes:
        return np.array(self._store[page])

    def import_page(self, page: int, content: PageBytes) -> None:
        self._store[page] = content

    def map_pages(self, count: int) -> None:
        """Have the system provide the memory of the first pages, while they are still empty."""
        self._store[:count, :: mmap.PAGESIZE] = 0

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return self._plan.take_profile()

    def take_stages(self) -> dict[str, float]:
        """Likewise within sparse attention, for an average thread. The first call starts this."""
        return {name: seconds / self.threads for name, seconds in self._plan.take_stages().items()}
