"""Reads Llama in Meta's own format, and converts it to Hugging Face's names and RoPE order."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from headstart.checkpoint import files
from headstart.checkpoint.tensors import Piece, StoredTensor, assemble
from headstart.checkpoint.torch_files import read_state_dict
from headstart.errors import ModelError

SHARDS = "consolidated.[0-9][0-9].pth"
ARGUMENT_FILES = "params.json", "model_args.json"

# Each of Meta's modules: Hugging Face's name, and the axis along which shards divide it.
_MODULES: dict[str, tuple[str, int | None]] = {
    "tok_embeddings": ("embed_tokens", 0),
    "attention_norm": ("input_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "ffn_norm": ("post_attention_layernorm", None),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "norm": ("norm", None),
    "output": ("lm_head", 0),
}
_NAME = re.compile(r"(?:model\.)?(layers\.\d+\.|)(.+)\.weight")
_BUFFERS = ("rope.freqs", "freqs_cis", "cache_k", "cache_v")


class Arguments(BaseModel):
    """Meta's params.json."""

    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000
    use_scaled_rope: bool = False
    max_seq_len: PositiveInt = 1


def read_arguments(path: Path) -> Arguments:
    try:
        return Arguments.model_validate(files.read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(f"{path} is invalid: {problem['loc'][0]}: {problem['msg']}.") from None


def read_shards(paths: Sequence[Path], arguments: Arguments) -> dict[str, StoredTensor]:
    """Join the tensor-parallel shards, each of which holds a slice of every matrix."""
    shards = [read_state_dict(path) for path in paths]
    joined = dict(shards[0])
    for name, first in shards[0].items():
        _, module = _parts(name)
        axis = _MODULES.get(module, ("", None))[1]
        if axis is None or len(first.shape) != 2:
            continue
        if module == "tok_embeddings" and first.shape[1] != arguments.dim:
            axis = 1  # before Llama 3
        try:
            slices = [shard[name] for shard in shards]
            *starts, total = accumulate((part.shape[axis] for part in slices), initial=0)
            offsets = [(0, start) if axis else (start, 0) for start in starts]
            shape = (first.shape[0], total) if axis else (total, first.shape[1])
            joined[name] = assemble(name, shape, list(map(Piece, offsets, slices)))
        except (LookupError, ValueError):
            raise ModelError(
                f"The shards in {paths[0].parent} disagree about {name}. "
                "Check that they all come from one model."
            ) from None
    return joined


def convert(
    tensors: Mapping[str, StoredTensor], arguments: Arguments
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The equivalent config.json and tensors. The model's reader validates them later."""
    head_size, converted = arguments.dim // arguments.n_heads, {}
    for name, tensor in tensors.items():
        layer, module = _parts(name)
        if module in ("attention.wq", "attention.wk") and _has_whole_heads(tensor, head_size):
            tensor = tensor.deinterleaved(head_size, head_size)
        if not name.endswith(_BUFFERS):
            new_name = f"{layer}{_MODULES[module][0]}.weight" if module in _MODULES else name
            converted[new_name] = tensor

    def rows(name: str) -> int:  # params.json may give a size as -1, or as a rounding rule
        return converted[name].shape[0] if name in converted and converted[name].shape else 1

    vocab_size = rows("embed_tokens.weight")
    # The files do not state the trained context. These are Code Llama's, Llama 3's and Llama 2's.
    trained = 16_384 if arguments.rope_theta == 1e6 else 8192 if vocab_size > 128_000 else 4096
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": arguments.dim,
        "intermediate_size": rows("layers.0.mlp.gate_proj.weight"),
        "num_hidden_layers": arguments.n_layers,
        "num_attention_heads": arguments.n_heads,
        "num_key_value_heads": arguments.n_kv_heads,
        "rms_norm_eps": arguments.norm_eps,
        "rope_parameters": {"rope_theta": arguments.rope_theta},
        "max_position_embeddings": max(arguments.max_seq_len, trained),
    }
    if arguments.use_scaled_rope:  # Llama 3.1 on; the two small sizes of 3.2 stretch further
        factor = 32 if arguments.dim in (2048, 3072) else 8
        rope = {"rope_type": "llama3", "rope_theta": arguments.rope_theta, "factor": factor}
        rope["original_max_position_embeddings"] = 8192
        config |= {"rope_parameters": rope, "max_position_embeddings": 131_072}
    return config, converted


def _parts(name: str) -> tuple[str, str]:
    found = _NAME.fullmatch(name)
    return (found[1], found[2]) if found else ("", "")


def _has_whole_heads(tensor: StoredTensor, head_size: int) -> bool:
    return (
        len(tensor.shape) == 2
        and all(tensor.shape)
        and head_size > 0
        and tensor.shape[0] % head_size == 0
    )
