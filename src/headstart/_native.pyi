import enum
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

BLOCK: int
BY_BLOCKS: int
PAGE_TOKENS: int

def supported_isas() -> list[str]: ...

class Dtype(enum.Enum):
    int8 = 0
    bf16 = 1
    fp16 = 2
    fp32 = 3
    int8_spans = 4
    int4 = 5
    int4_unrotated = 6
    int4_iq4 = 7
    int4_mxfp4 = 8
    int4_even = 9

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    relu = 3
    gelu = 4
    soft_cap = 5
    clamped_swiglu = 6
    sigmoid = 7

class Tensor:
    def __init__(self, bytes: NDArray[np.uint8], dtype: Dtype) -> None: ...

class Norm:
    def __init__(
        self, gain: list[float], bias: list[float], epsilon: float, centered: bool
    ) -> None: ...

class MatrixLayout:
    def __init__(self, dtype: Dtype, inputs: int, outputs: int, gated: bool) -> None: ...
    @property
    def bytes(self) -> int: ...

def allocate(bytes: int, /) -> NDArray[np.uint8]: ...
def pack(
    runtime: Runtime, layout: MatrixLayout, memory: NDArray[np.uint8], first: int, weights: Tensor
) -> bool: ...

class Matrix:
    def __init__(
        self, runtime: Runtime, layout: MatrixLayout, memory: NDArray[np.uint8], bias: list[float]
    ) -> None: ...

class Epilogue:
    def __init__(
        self, activation: Activation, multiplier: float, limit: float = 0, slope: float = 0
    ) -> None: ...

class Experts:
    def __init__(
        self,
        ins: list[Matrix],
        outs: list[Matrix],
        after_in: Epilogue,
        after_out: Epilogue,
        per_row: int,
        renormalizes: bool,
    ) -> None: ...

class LowRank:
    def __init__(self, layout: MatrixLayout, a: Tensor, b: Tensor) -> None: ...

class Policy:
    def __init__(
        self,
        keep_first: int,
        keep_last: int,
        sketched: int,
        scored: int,
        ranks_outside: bool,
        evicts: bool,
        coverage: float,
    ) -> None: ...

class AttentionShape:
    def __init__(
        self, heads: int, kv_heads: int, head_size: int, dtype: Dtype, policy: Policy
    ) -> None: ...

class Scoring:
    def __init__(
        self,
        scale: float,
        window: int,
        cap: float,
        sinks: list[float],
        growth: float,
        growth_period: int,
        basis: list[float],
        rank: Callable[[int, NDArray[np.float32], NDArray[np.float32]], NDArray[np.float32]] | None,
    ) -> None: ...

class BidirectionalAttention:
    def __init__(
        self,
        heads: int,
        head_size: int,
        scale: float,
        bias: list[float],
        quantized: bool,
        first_only: bool,
    ) -> None: ...

class Convolution:
    def __init__(
        self, taps: int, weights: list[float], bias: list[float], silu: bool, state_offset: int
    ) -> None: ...

class DeltaRule:
    def __init__(
        self,
        key_heads: int,
        key_size: int,
        value_size: int,
        rates: list[float],
        biases: list[float],
        state_offset: int,
    ) -> None: ...

class Ceilings:
    int8_operations: float
    fp32_operations: float
    bytes_read: float

class MatrixUnit:
    @property
    def name(self) -> str: ...
    @property
    def needs_trial(self) -> bool: ...

class UnitTrial:
    @property
    def same_bits(self) -> bool: ...
    @property
    def speedup(self) -> float: ...
    @property
    def passed(self) -> bool: ...

def matrix_unit_for(isa: str) -> MatrixUnit | None: ...
def copy_of_file(descriptor: int, start: int, bytes: int) -> NDArray[np.uint8]: ...
def interleave_memory(nodes: int) -> None: ...

class Runtime:
    def __init__(self, isa: str, threads: int, cpus: list[list[int]]) -> None: ...
    def use_matrix_unit(self, unit: MatrixUnit) -> None: ...
    @property
    def matrix_unit(self) -> MatrixUnit | None: ...
    def try_matrix_unit(self, unit: MatrixUnit) -> UnitTrial: ...
    def start_recording(self) -> None: ...
    def stop_recording(self) -> list[list[float]]: ...
    def measure_ceilings(self) -> Ceilings: ...
    def page_bytes(self, shapes: list[AttentionShape]) -> int: ...

class Plan:
    @overload
    def __init__(
        self, runtime: Runtime, shapes: list[AttentionShape], pages: int, groups: list[int]
    ) -> None: ...
    @overload
    def __init__(self, runtime: Runtime) -> None: ...
    def add_embed(
        self, table: Tensor, by_position: bool, multiplier: float, residual: int | None, out: int
    ) -> None: ...
    def add_cos_sin(self, frequencies: list[float], magnitude: float, out: int) -> None: ...
    def add_linear(
        self,
        matrix: Matrix,
        x: int,
        norm: Norm | None,
        epilogue: Epilogue,
        residual: int | None,
        out: int,
        updates: dict[int, LowRank],
    ) -> None: ...
    def add_experts(
        self,
        experts: Experts,
        x: int,
        norm: Norm | None,
        logits: int,
        residual: int | None,
        out: int,
    ) -> None: ...
    def add_norm(self, x: int, norms: list[Norm], residual: int | None, out: int) -> None: ...
    def add_attend(
        self,
        layer: int,
        qkv: int,
        cos_sin: int | None,
        scoring: Scoring,
        outputs_only: bool,
        out: int,
    ) -> None: ...
    def add_attend_bidirectionally(
        self, qkv: int, attention: BidirectionalAttention, out: int
    ) -> None: ...
    def add_convolve(self, x: int, convolution: Convolution, out: int) -> None: ...
    def add_delta_rule(self, qkv: int, gates: int, rule: DeltaRule, out: int) -> None: ...
    def add_multiply(self, x: int, factor: float, by: int | None, first: int, out: int) -> None: ...
    def add_observer(self, buffers: list[int], observe: Callable[..., None]) -> None: ...
    def add_all_reduce(self, x: int, sum: Callable[..., None]) -> None: ...
    def add_select_outputs(self, x: int, out: int) -> None: ...
    def set_head(self, matrix: Matrix, x: int, norm: Norm | None, epilogue: Epilogue) -> None: ...
    def step(self, *batch: NDArray[np.int32] | bool) -> None: ...
    def advance(
        self,
        tokens: NDArray[np.int32],
        positions: NDArray[np.int32],
        query_start_loc: NDArray[np.int32],
        first: int,
        max_seconds: float,
        /,
    ) -> int | None: ...
    def rows(self, buffer: int, /) -> NDArray[np.float32]: ...
    def head(self, first_row: int, out: NDArray[np.float32]) -> None: ...
    def sample_and_decode_ahead(
        self, draws: Sequence[tuple[float, int, float, float, float]], kv_budget: Sequence[int]
    ) -> list[int]: ...
    def decode_ahead(self, tokens: Sequence[int], kv_budget: Sequence[int]) -> None: ...
    def is_decoding_ahead(self) -> bool: ...
    def drop_next_step(self) -> None: ...
    def pages(self) -> NDArray[np.uint8]: ...
    def take_profile(self) -> dict[str, float]: ...
    def take_stages(self) -> dict[str, float]: ...

class Sampler:
    def __init__(
        self, isa: str, inverse_temperature: float, top_k: int, top_p: float, min_p: float
    ) -> None: ...
    def draw(self, logits: NDArray[np.float32], best: int, uniform: float) -> int: ...

def mask_logits(logits: NDArray[np.float32], allowed: bytes) -> None: ...
def rank_tokens(
    isa: str, logits: NDArray[np.float32], best: int, token: int, count: int
) -> tuple[float, int, list[int]]: ...
