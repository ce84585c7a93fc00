import enum

import numpy as np
from numpy.typing import NDArray

BLOCK: int
PAGE_TOKENS: int

def supported_isas() -> list[str]: ...

class Dtype(enum.Enum):
    int8 = 0
    bf16 = 1
    fp16 = 2
    fp32 = 3

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Tensor:
    def __init__(self, bytes: NDArray[np.uint8], dtype: Dtype) -> None: ...

class Norm:
    def __init__(
        self, gain: list[float], bias: list[float], epsilon: float, centered: bool
    ) -> None: ...

class Matrix:
    def pack(self, first: int, weights: Tensor, bias: list[float]) -> bool: ...

class AttentionShape:
    def __init__(self, layers: int, heads: int, kv_heads: int, head_size: int) -> None: ...

class Ceilings:
    int8_operations: float
    fp32_operations: float
    bytes_read: float

class Runtime:
    def __init__(self, isa: str, threads: int) -> None: ...
    def measure_ceilings(self) -> Ceilings: ...
    def page_bytes(self, dtype: Dtype, shape: AttentionShape) -> int: ...

class Plan:
    def __init__(
        self, runtime: Runtime, kv_dtype: Dtype, shape: AttentionShape, pages: int
    ) -> None: ...
    @property
    def weight_bytes(self) -> int: ...
    def new_matrix(self, dtype: Dtype, inputs: int, outputs: int, gated: bool) -> Matrix: ...
    def add_embed(self, tokens: Tensor, positions: Tensor | None, out: int) -> None: ...
    def add_turns(self, frequencies: list[float], out: int) -> None: ...
    def add_linear(
        self,
        matrix: Matrix,
        x: int,
        norm: Norm | None,
        activation: Activation,
        residual: int | None,
        out: int,
    ) -> None: ...
    def add_attend(
        self, layer: int, qkv: int, turns: int | None, scale: float, outputs_only: bool, out: int
    ) -> None: ...
    def add_keep_outputs(self, x: int, out: int) -> None: ...
    def set_head(self, matrix: Matrix, x: int, norm: Norm | None) -> None: ...
    def step(self, *batch: NDArray[np.int32]) -> None: ...
    def head(self, first_row: int, out: NDArray[np.float32]) -> None: ...
    def take_profile(self) -> dict[str, float]: ...

class Sampler:
    def __init__(self, isa: str, inverse_temperature: float, top_k: int, top_p: float) -> None: ...
    def draw(self, logits: NDArray[np.float32], best: int, uniform: float) -> int: ...
