"""A tiny Llama saved in each layout, by torch and sentencepiece themselves."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from io import BytesIO

import checkpoints
import sentencepiece
import torch
from safetensors.torch import load_file

META_CONFIG = {"hidden_size": 96, "head_dim": 24, "num_attention_heads": 4, "rms_norm_eps": 1e-5}
META_ARGUMENTS = {
    "dim": 96,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": -1,
}
META_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.": "attention.w",
    "_proj": "",
    "mlp.gate": "feed_forward.w1",
    "mlp.down": "feed_forward.w2",
    "mlp.up": "feed_forward.w3",
    "lm_head": "output",
}

SAVE_AS_ONE_OF_TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, source, folder = sys.argv[1:]
dist.init_process_group("gloo", f"file://{source}.meeting", rank=int(rank), world_size=2)
mesh, tensors = init_device_mesh("cpu", (2,)), torch.load(source)
for name, tensor in tensors.items():
    if tensor.ndim == 2:
        tensors[name] = distribute_tensor(tensor, mesh, [Shard(int("wo" in name or "w2" in name))])
dcp.save(tensors | {"step": 5}, checkpoint_id=folder)
dist.destroy_process_group()
"""


def take_tensors(folder):
    """Leaves the folder without weights."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def as_split(source, folder):
    """As transformers-neuronx's save_pretrained_split does."""
    tensors = take_tensors(shutil.copytree(source, folder, dirs_exist_ok=True))
    (inner := folder / "pytorch_model.bin").mkdir()
    names = {name: f"p{index}.{name}" for index, name in enumerate(tensors)}
    (inner / "key_to_filename.json").write_text(json.dumps(names))
    for name, tensor in tensors.items():
        torch.save(tensor, inner / names[name])
    return folder


def meta_tensors(source):
    """Under Meta's names, with the two halves of each rotary head interleaved."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(-1, 2, 12, 96).transpose(1, 2).reshape(-1, 96)
        for theirs, metas in META_NAMES.items():
            name = name.replace(theirs, metas)
        tensors[name] = tensor.clone()
    return tensors


def as_meta_shards(source, folder, shards=2, embedding_axis=1):
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(shards):
        shard = {"rope.freqs": torch.ones(12)}
        for name, tensor in meta_tensors(source).items():
            axis = embedding_axis if "tok_" in name else int("wo" in name or "w2" in name)
            shard[name] = tensor.chunk(shards, axis)[rank].clone() if tensor.ndim == 2 else tensor
        torch.save(shard, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps(META_ARGUMENTS))
    return folder


def as_distributed(source, folder):
    """With its arguments and its tokenizer above it, as TorchServe's converter leaves them."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(meta_tensors(source), whole := source.with_suffix(".pt"))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SAVE_AS_ONE_OF_TWO_RANKS]
    ranks = [subprocess.Popen([*command, rank, whole, folder], env=variables) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    arguments = META_ARGUMENTS | {"ffn_dim_multiplier": None, "max_seq_len": 512}
    (folder.parent / "model_args.json").write_text(json.dumps(arguments))
    (folder.parent / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


@cache
def sentencepiece_model(**changes):
    """Trained with Llama 2's options."""
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    lines = [*checkpoints.PROSE[:9000].split(". "), *["a    b [INST] héllo"] * 30]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := BytesIO()),
        vocab_size=checkpoints.VOCAB,
        minloglevel=2,
        num_threads=1,
        **options | changes,
    )
    return model.getvalue()


def dialog_tokens(dialog):
    """Llama 2's format, as Meta describes it."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    texts = [message["content"] for message in dialog]
    if dialog[0]["role"] == "system":
        texts[:2] = [f"<<SYS>>\n{texts[0]}\n<</SYS>>\n\n{texts[1]}"]
    tokens = []
    for user, answer in zip(texts[:-1:2], texts[1::2], strict=True):
        tokens += [1, *pieces.encode(f"[INST] {user.strip()} [/INST] {answer.strip()} "), 2]
    return [*tokens, 1, *pieces.encode(f"[INST] {texts[-1].strip()} [/INST]")]
