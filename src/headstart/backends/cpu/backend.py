"""Runs each step as one call to a recorded native plan, with the GIL released."""

import logging
import mmap
from collections.abc import Sequence

import numpy as np

from headstart import _native
from headstart.backends.base import Backend, BackendConfig, Batch, Ceilings, Draw, Ints, PageBytes
from headstart.backends.cpu.first_position import first_tokens
from headstart.backends.cpu.numerics import numerics_id
from headstart.backends.cpu.packing import pack_together
from headstart.backends.cpu.policies import kv_budgets
from headstart.backends.cpu.recorder import Recorder
from headstart.backends.cpu.sizing import CpuSizing
from headstart.checkpoint.tensors import FLOAT_DTYPES
from headstart.model import decoder
from headstart.model.layers import Model
from headstart.model.rankers import Floats

logger = logging.getLogger(__name__)


class CpuBackend(Backend):
    """A decoder with packed weights, and its KV cache, in this process's memory."""

    page_tokens = _native.PAGE_TOKENS

    def __init__(self, model: Model, backend_config: BackendConfig) -> None:
        super().__init__(model, backend_config)
        self._model = model
        self._sizing = sizing = CpuSizing(model, backend_config)
        sizing.apply_to(self)

        groups = list(self.groups.of_cache)
        self._plan = _native.Plan(sizing.runtime, sizing.shapes, self.num_pages, groups)
        self._kv_cache = self._plan.pages().reshape(self.num_pages, self.page_bytes)
        self._matrices = pack_together(sizing.runtime, model, self.dtype)
        self._first_logits: dict[int, Floats] = {}  # by output row. See first_position.py
        self._artifacts = {each.file for each in self._matrices.values() if each.file}
        recorder = Recorder(self._plan, sizing, self._matrices, backend_config, self._keys)
        decoder.forward(model, recorder)
        # A step that may be dropped must change no stored token, and must not call Python.
        is_droppable = not (
            self.state_pages or self.policy.evicts or self.policy.rank or self._keys
        )
        self.decodes_ahead = is_droppable and self.threads > 1 and not backend_config.all_reduce
        if kept := sum(each.dtype.startswith("int4_") for each in self._matrices.values()):
            logger.info(
                "%d of the %d matrices keep their file's 4-bit values, and the others have 8 bits "
                "or more. --dtype int8 reads prompts faster, and decodes more slowly.",
                kept,
                len(self._matrices),
            )
        if sizing.widened_layers:
            layers = ", ".join(
                f"{index} ({dtype})" for index, dtype in sizing.widened_layers.items()
            )
            logger.info("These layers' keys have outliers, and keep more bits: %s", layers)

    @property
    def reserved_bytes(self) -> int:
        return super().reserved_bytes + self._sizing.table_bytes

    def step(self, batch: Batch) -> None:
        self._check_weights()
        self._first_logits = {}
        if self.dtype not in FLOAT_DTYPES and 0 in batch.positions.tolist():
            self._compute_first_logits(batch)
        self._run(batch, kv_budgets(self.policy, batch), precise=False)
        self._check_weights()  # before any page of this step is cached

    def compute_logits(self, first: int, count: int) -> Floats:
        logits = self._head(first, count)
        for row, precise in self._first_logits.items():
            if first <= row < first + count:
                logits[row - first] = precise
        return logits

    def decode_ahead(self, batch: Batch, tokens: Sequence[int]) -> None:
        self._plan.decode_ahead(tokens, kv_budgets(self.policy, batch, ahead=1).tolist())

    def step_and_decode_ahead(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        kv_budget = kv_budgets(self.policy, batch, ahead=1).tolist()
        self.step(batch)
        tokens = self._plan.sample_and_decode_ahead(draws, kv_budget)
        self._check_weights()
        return tokens

    def is_decoding_ahead(self) -> bool:
        return self._plan.is_decoding_ahead()

    def _compute_first_logits(self, batch: Batch) -> None:
        outputs = np.flatnonzero(batch.positions[batch.output_rows] == 0).astype(np.int32)
        if outputs.size and not self._keys:  # which would count those tokens twice
            self._run(first_tokens(batch, outputs, self.page_tokens), outputs[:0], precise=True)
            logits = self._head(0, len(outputs))
            self._first_logits = dict(zip(outputs.tolist(), logits, strict=True))

    def _run(self, batch: Batch, kv_budget: Ints, *, precise: bool) -> None:
        tokens = batch.tokens, batch.positions, batch.slot_mapping
        sequences = batch.query_start_loc, batch.seq_lens, batch.page_starts, batch.pages
        rest = batch.states, batch.state_rows, batch.first_pages, batch.adapters
        self._plan.step(*tokens, *sequences, batch.output_rows, kv_budget, *rest, precise)

    def _head(self, first: int, count: int) -> Floats:
        width = self._model.head.outputs
        logits = np.empty((count, width + -width % _native.BLOCK), np.float32)
        self._plan.head(first, logits)
        self._check_weights()
        return logits[:, :width]

    def copy_page(self, source: int, target: int) -> None:
        self._plan.drop_next_step()
        self._kv_cache[target] = self._kv_cache[source]

    def export_page(self, page: int) -> PageBytes:
        self._plan.drop_next_step()
        return np.array(self._kv_cache[page])

    def import_page(self, page: int, content: PageBytes) -> None:
        self._plan.drop_next_step()
        self._kv_cache[page] = content

    def numerics(self) -> bytes:
        return self.groups.in_numerics(numerics_id(self._model, self._matrices, self._sizing))

    def measure_ceilings(self) -> Ceilings:
        peak = self._sizing.runtime.measure_ceilings()
        operations = peak.fp32_operations if self.dtype in FLOAT_DTYPES else peak.int8_operations
        return Ceilings(operations, peak.bytes_read)

    def map_pages(self, count: int) -> None:
        self._kv_cache[:count, :: mmap.PAGESIZE] = 0

    def take_profile(self) -> dict[str, float]:
        return self._plan.take_profile()

    def take_stages(self) -> dict[str, float]:
        return {name: seconds / self.threads for name, seconds in self._plan.take_stages().items()}

    def _check_weights(self) -> None:
        """An artifact is memory-mapped, so a write to its file would change the model."""
        for file in self._artifacts:
            file.check_unchanged()
