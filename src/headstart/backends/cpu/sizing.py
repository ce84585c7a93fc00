"""Chooses a model's kernels and KV dtypes, and computes its memory, without allocating any."""

from headstart import _native, machine
from headstart.backends.base import BackendConfig
from headstart.backends.cpu.lora import adapter_bytes
from headstart.backends.cpu.packing import packed_bytes
from headstart.backends.cpu.policies import native_policy
from headstart.backends.cpu.runtime import choose_isa, shared_runtime
from headstart.backends.memory import Memory
from headstart.backends.sizing import Sizing
from headstart.checkpoint.tensors import FLOAT_DTYPES
from headstart.model.layers import Attention, Model
from headstart.model.outliers import safe_kv_dtype


class CpuSizing(Sizing):
    def __init__(self, model: Model, backend_config: BackendConfig) -> None:
        super().__init__(model, backend_config)
        settings = backend_config.settings
        self.processor, self.kernels = machine.processor_name(), choose_isa(settings.isa)
        self.runtime = shared_runtime(settings.isa, self.threads)
        if (unit := self.runtime.matrix_unit) and settings.dtype not in FLOAT_DTYPES:
            self.matrix_unit = unit.name
        self.memory = Memory.of_host(backend_config)
        self.weight_bytes = packed_bytes(model, settings.dtype)
        self.table_bytes = sum(table.bytes for table in model.tables)
        self.adapter_bytes = adapter_bytes(backend_config.adapters, model, settings.dtype)

        dtypes = [safe_kv_dtype(self.kv_dtype, each.lossy_kv_dtypes) for each in model.caches]
        self.layer_dtypes = dtypes
        self.widened_layers = {
            index: dtypes[mixer.cache]
            for index, layer in enumerate(model.layers)
            if isinstance(mixer := layer.mixer, Attention) and dtypes[mixer.cache] != self.kv_dtype
        }
        self.shapes = [
            _native.AttentionShape(*each.heads, _native.Dtype[dtype], native_policy(self.policy))
            for each, dtype in zip(model.caches, dtypes, strict=True)
        ]
        cache_bytes = [self.runtime.page_bytes([shape]) for shape in self.shapes]
        self._size_pool(model, backend_config, cache_bytes)
