"""A checkpoint's tensors, checked against its configuration and sorted into the decoder's roles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headstart.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, read_tensors
from headstart.errors import ModelError
from headstart.model.config import Config, read_config
from headstart.model.families import Family


@dataclass(frozen=True)
class Norm:
    gain: StoredTensor
    bias: StoredTensor | None
    epsilon: float
    centered: bool


@dataclass(frozen=True)
class Affine:
    weight: StoredTensor  # [outputs, inputs]
    bias: StoredTensor | None = None


@dataclass(frozen=True)
class Linear:
    """Its parts' outputs side by side or, if `gated`, activation(first part) * second part."""

    parts: Sequence[Affine]
    gated: bool = False
    sensitive: bool = False  # needs more than 8 bits

    @property
    def inputs(self) -> int:
        return int(self.parts[0].weight.array.shape[1])

    @property
    def outputs(self) -> int:
        return sum(len(part.weight.array) for part in self.parts) // (2 if self.gated else 1)

    @property
    def size(self) -> int:
        return sum(part.weight.array.size for part in self.parts)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True)
class Model:
    config: Config
    tokens: StoredTensor
    positions: StoredTensor | None
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear

    @property
    def matrix_size(self) -> int:
        """How many weights all the matrices hold."""
        return self.head.size + sum(
            layer.qkv.size + layer.attention_out.size + layer.mlp_in.size + layer.mlp_out.size
            for layer in self.layers
        )


def read_model(folder: Path) -> Model:
    return _Reader(folder, *read_config(folder)).model()


class _Reader:
    def __init__(self, folder: Path, family: Family, config: Config) -> None:
        self._folder, self._family, self._config = folder, family, config
        self._unused = {
            name.removeprefix(family.base_prefix): tensor
            for name, tensor in read_tensors(folder).items()
        }

    def model(self) -> Model:
        config, modules = self._config, self._family.modules
        tokens = self._take(f"{modules['tokens'][0]}.weight", config.vocab_size, config.width)
        positions = None
        if not self._family.rotary:
            name = f"{modules['positions'][0]}.weight"
            positions = self._take(name, config.context, config.width)
        head, head_name = tokens, f"{modules['head'][0]}.weight"
        if head_name in self._unused or not config.tie_word_embeddings:
            head = self._take(head_name, config.vocab_size, config.width)
        model = Model(
            config,
            tokens,
            positions,
            [self._layer(self._family.layer_prefix.format(i)) for i in range(config.layers)],
            self._norm("", "final_norm"),
            Linear([Affine(head)], sensitive=self._family.sensitive_head),
        )
        # A weight that the decoder leaves out would give wrong answers without a sign.
        for name in self._unused:
            if not re.fullmatch(self._family.ignored, name):
                raise self._mismatch(f"has the tensor {name}, for which its config has no place")
        return model

    def _layer(self, prefix: str) -> Layer:
        config = self._config
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        gated = len(self._family.modules["mlp_in"]) == 2
        mlp_widths = [config.mlp_width] * (2 if gated else 1)
        return Layer(
            self._norm(prefix, "attention_norm"),
            Linear(self._parts(prefix, "qkv", config.width, [queries, keys, keys])),
            Linear(self._parts(prefix, "attention_out", queries, [config.width])),
            self._norm(prefix, "mlp_norm"),
            Linear(self._parts(prefix, "mlp_in", config.width, mlp_widths), gated),
            Linear(self._parts(prefix, "mlp_out", config.mlp_width, [config.width])),
        )

    def _norm(self, prefix: str, role: str) -> Norm:
        module, width = prefix + self._family.modules[role][0], self._config.width
        gain, bias = self._take(f"{module}.weight", width), self._bias(module, width)
        return Norm(gain, bias, self._config.norm_epsilon, self._family.centered_norm)

    def _parts(self, prefix: str, role: str, inputs: int, widths: list[int]) -> list[Affine]:
        modules = [prefix + name for name in self._family.modules[role]]
        if len(modules) == 1:  # already joined in the checkpoint
            widths = [sum(widths)]
        parts = []
        for module, outputs in zip(modules, widths, strict=True):
            if self._family.transposed:
                weight = self._take(f"{module}.weight", inputs, outputs).transposed()
            else:
                weight = self._take(f"{module}.weight", outputs, inputs)
            parts.append(Affine(weight, self._bias(module, outputs)))
        return parts

    def _bias(self, module: str, width: int) -> StoredTensor | None:
        name = f"{module}.bias"
        return self._take(name, width) if name in self._unused else None

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            raise self._mismatch(f"lacks the tensor {name}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise ModelError(
                f"The tensor {name} in {self._folder} is of type {tensor.dtype}. "
                f"Give weights in one of: {', '.join(FLOAT_DTYPES)}."
            )
        if tensor.array.shape != shape:
            raise self._mismatch(f"has {name} as {tensor.array.shape}; its config implies {shape}")
        return tensor

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(
            f"The checkpoint in {self._folder} {problem}. "
            "Check that config.json and the weights come from the same model."
        )
