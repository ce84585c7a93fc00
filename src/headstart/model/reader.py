"""Builds a Model from a checkpoint: finds each role's tensors, and checks their shapes."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headstart.checkpoint import artifact
from headstart.checkpoint.base import Checkpoint, PackedMatrix
from headstart.checkpoint.files import Files
from headstart.checkpoint.tensors import StoredTensor, zeros
from headstart.errors import ModelError
from headstart.model.config import read_config
from headstart.model.families import Role
from headstart.model.outliers import lossy_kv_dtypes
from headstart.model.unplaced import UnplacedTensors
from headstart.model.weights import Layer, Linear, Model, Norm, Vector

logger = logging.getLogger(__name__)

# Heads for other tasks, which training leaves beside the language model's. None feeds its logits.
_OTHER_HEADS = r"(v_head|value_head|score|classifier|qa_outputs|multiple_choice_head|mtp)\..+"


def read_model(checkpoint: Checkpoint) -> Model:
    return _Reader(checkpoint).model()


def read_headless_model(checkpoint: Checkpoint) -> Model:
    """For embeddings: on any backend, its logits are its last hidden states."""
    return _HeadlessReader(checkpoint).model()


def dummy_model(files: Files, make_tensor: Callable[..., StoredTensor] = zeros) -> Model:
    """A model from its config alone. `make_tensor(name, *shape)` stands in for each tensor."""
    return _DummyReader(files, make_tensor).model()


class _Reader:
    """Takes tensors out of `_unused` as it places them, so that any left over can be reported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._location = checkpoint, checkpoint.files.location
        self._family, self._config = read_config(checkpoint.files)
        self._unused = UnplacedTensors(checkpoint, self._family.base_prefix)
        self._unpacked: dict[str, StoredTensor] = {}
        self._ignored: list[str] = []

    def model(self) -> Model:
        config, family = self._config, self._family
        width, embedding_width = config.width, config.embedding_width
        embed_tokens, head = self._embeddings_and_head()
        projected = embedding_width != width and "project_in" in family.modules
        has_final_norm = config.norm_first and not config.no_final_norm
        model = Model(
            config=config,
            embed_tokens=embed_tokens,
            project_in=self._linear(None, "project_in", embedding_width, [width])
            if projected
            else None,
            embed_positions=None if family.rotary else self._positions(),
            layers=[self._layer(index) for index in range(config.layers)],
            final_norm=self._norms(None, "final_norm", width)[0] if has_final_norm else None,
            project_out=self._linear(None, "project_out", width, [embedding_width])
            if projected
            else None,
            head=replace(head, sensitive=head.sensitive or family.sensitive_head),
            unpacked=self._unpacked,
        )
        self._check_unused()
        return model

    def _embeddings_and_head(self) -> tuple[StoredTensor, Linear]:
        """Tied weights may be stored under either name. If both are stored, both are used."""
        config = self._config
        modules = self._family.modules
        table, head = f"{modules['embed_tokens'][0]}.weight", f"{modules['head'][0]}.weight"
        stored = [name for name in (table, head) if name in self._unused]
        if len(stored) == 1 and not self._checkpoint.matrices:  # an artifact holds its head apart
            if not config.tie_word_embeddings:
                raise ModelError(
                    f"The checkpoint in {self._location} has only one of {table} and {head}. "
                    "If they are tied, set tie_word_embeddings to true in its config. "
                    "Otherwise, check that no file of it is missing."
                )
            self._unused[table] = self._unused.pop(stored[0])
        embed_tokens = self._take_unpacked(table, config.vocab_size, config.embedding_width)
        shared = embed_tokens if config.tie_word_embeddings and head not in self._unused else None
        return embed_tokens, self._linear(
            None, "head", config.embedding_width, [config.vocab_size], shared=shared
        )

    def _check_unused(self) -> None:
        self._ignore(*[name for name in self._unused if re.fullmatch(_OTHER_HEADS, name)])
        self._unused.refuse_all_except(self._family.ignored)
        if self._ignored:
            first, *others = self._ignored
            logger.warning(
                "Ignoring %s in %s, as transformers does: the model that its config describes "
                "has no such tensor.",
                f"{first} and {len(others)} more" if others else first,
                self._location,
            )

    def _positions(self) -> StoredTensor:
        first, config = self._family.first_position, self._config
        name = f"{self._family.modules['embed_positions'][0]}.weight"
        table = self._take_unpacked(name, first + config.context, config.width)
        return table.reordered(np.arange(first, first + config.context)) if first else table

    def _layer(self, index: int) -> Layer:
        config, width = self._config, self._config.width
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        qkv = self._linear(index, "qkv", width, [queries, keys, keys])
        head_norms: list[Norm] = []
        # The typical magnitude of each dimension of Q and K, which reveals outliers.
        sizes = np.hypot(np.zeros(qkv.outputs, np.float32) if qkv.bias is None else qkv.bias, 1)
        if norms := self._norms(index, "head_norms", config.head_size):
            head_norms = [norms[0]] * config.heads + [norms[1]] * config.kv_heads
            sizes = np.abs(np.concatenate([norm.gain for norm in head_norms]))
        by_head = sizes[: queries + keys].reshape(-1, config.head_size)
        lossy = lossy_kv_dtypes(
            by_head[: config.heads], by_head[config.heads :], config.attention_scale(index)
        )
        mlp_widths = [config.mlp_width] * len(self._family.modules["mlp_in"])
        return Layer(
            attention_norm=self._norms(index, "attention_norm", width)[0],
            qkv=replace(qkv, sensitive="int8" in lossy),  # the outliers magnify its errors too
            head_norms=head_norms,
            lossy_kv_dtypes=lossy,
            attention_out=self._linear(index, "attention_out", queries, [width]),
            mlp_norm=next(iter(self._norms(index, "mlp_norm", width)), None),
            mlp_in=self._linear(index, "mlp_in", width, mlp_widths),
            mlp_out=self._linear(index, "mlp_out", config.mlp_width, [width]),
        )

    def _modules(self, layer: int | None, role: Role) -> list[str]:
        prefix = "" if layer is None else self._family.layer_prefix.format(layer)
        return [prefix + name for name in self._family.modules.get(role, ())]

    def _norms(self, layer: int | None, role: Role, width: int) -> list[Norm]:
        def norm(module: str) -> Norm:
            epsilon, centered = self._config.norm_epsilon, self._family.centered_norm
            if not self._config.affine_norms:
                self._ignore(f"{module}.weight", f"{module}.bias")
                return Norm(np.ones(width, np.float32), None, epsilon, centered)
            if not centered:
                self._ignore(f"{module}.bias")
            gain, bias = self._take_unpacked(f"{module}.weight", width), self._bias(module, width)
            return Norm(gain.to_float32(), bias.to_float32() if bias else None, epsilon, centered)

        return [norm(module) for module in self._modules(layer, role)]

    def _linear(
        self,
        layer: int | None,
        role: Role,
        inputs: int,
        widths: list[int],
        shared: StoredTensor | None = None,
    ) -> Linear:
        name, modules = role if layer is None else f"{layer}.{role}", self._modules(layer, role)
        gated = role == "mlp_in" and len(modules) == 2
        outputs = widths[0] if gated else sum(widths)
        sized = list(zip(modules, widths if len(modules) > 1 else [outputs], strict=True))
        arrange = self._deinterleaved if role == "qkv" and self._family.interleaved else list

        def weight(module: str, rows: int) -> StoredTensor:
            if self._family.transposed and layer is not None:
                return self._take(f"{module}.weight", inputs, rows).transposed()
            return self._take(f"{module}.weight", rows, inputs)

        parts: Sequence[StoredTensor] | PackedMatrix
        if self._checkpoint.matrices:
            parts = self._packed(name, inputs, outputs, gated)
        else:
            parts = [shared] if shared else arrange([weight(*each) for each in sized])
        if not self._has_bias(role):
            self._ignore(*(f"{module}.bias" for module in modules))
        bias = self._joined_bias(sized, arrange)
        return Linear(
            name=name, inputs=inputs, outputs=outputs, gated=gated, parts=parts, bias=bias
        )

    def _deinterleaved(self, qkv: list[StoredTensor]) -> list[StoredTensor]:
        sizes = self._config.head_size, self._config.rotary_size
        return [*(part.deinterleaved(*sizes) for part in qkv[:2]), qkv[2]]

    def _packed(self, name: str, *shape: int) -> PackedMatrix:
        matrix = self._checkpoint.matrices.get(name)
        if matrix is None or (matrix.inputs, matrix.outputs, matrix.gated) != shape:
            raise artifact.damaged(self._location, f"the matrix {name} does not fit its config")
        return matrix

    def _has_bias(self, role: Role) -> bool:
        attention, mlp = self._config.attention_bias, self._config.mlp_bias
        switches = {"qkv": attention, "attention_out": attention, "mlp_in": mlp, "mlp_out": mlp}
        return role in self._family.biased and switches.get(role, True)

    def _joined_bias(
        self,
        modules: list[tuple[str, int]],
        arrange: Callable[[list[StoredTensor]], list[StoredTensor]],
    ) -> Vector | None:
        found = [self._bias(*each) for each in modules]
        if not any(found):
            return None
        whole = [bias or zeros(*each) for bias, each in zip(found, modules, strict=True)]
        return np.concatenate([bias.to_float32() for bias in arrange(whole)])

    def _bias(self, module: str, width: int) -> StoredTensor | None:
        """None if it is not stored, which counts as zero, as in transformers."""
        name = f"{module}.bias"
        return self._take_unpacked(name, width) if name in self._unused else None

    def _ignore(self, *names: str) -> None:
        self._ignored += [name for name in names if self._unused.pop(name, None)]

    def _take_unpacked(self, name: str, *shape: int) -> StoredTensor:
        """Take a tensor that is not a matrix. An artifact stores these as they are."""
        tensor = self._unpacked[name] = self._take(name, *shape)
        return tensor

    def _take(self, name: str, *shape: int) -> StoredTensor:
        return self._unused.take(name, *shape)


class _HeadlessReader(_Reader):
    """Its head is the identity, which fp16 holds exactly."""

    def _embeddings_and_head(self) -> tuple[StoredTensor, Linear]:
        modules, width = self._family.modules, self._config.embedding_width
        for parameter in ("weight", "bias"):
            self._unused.pop(f"{modules['head'][0]}.{parameter}", None)
        table = self._take(f"{modules['embed_tokens'][0]}.weight", self._config.vocab_size, width)
        rows = np.eye(width, dtype=np.float16)
        parts = [StoredTensor("identity", "fp16", rows.shape, rows.__getitem__)]
        head = Linear(name="head", inputs=width, outputs=width, gated=False, parts=parts, bias=None)
        return table, replace(head, sensitive=True)


class _DummyReader(_Reader):
    """Makes up each tensor that the reader asks for."""

    def __init__(self, files: Files, make_tensor: Callable[..., StoredTensor]) -> None:
        super().__init__(Checkpoint("", files, {}))
        self._make_tensor = make_tensor

    def _take(self, name: str, *shape: int) -> StoredTensor:
        return self._make_tensor(name, *shape)
