"""Each layout of a checkpoint gives the very logits of the same weights in safetensors."""

import json
import os
import shutil
import subprocess
import sys

import checkpoints
import layouts
import numpy as np
import pytest
import torch
from checkpoints import edit_json
from layouts import as_meta_shards, as_split, take_tensors
from safetensors.torch import save_file

from headstart import LLM, ModelError
from headstart.checkpoint import tensors as stored

TOKENS = checkpoints.random_tokens(70)


def logits(folder):
    with LLM(folder, dtype="fp32") as llm:
        return llm.logits(TOKENS)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that slabs begin and end inside heads and shards, as a large model's do."""
    monkeypatch.setattr(stored, "_SLAB_BYTES", 7000)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "config",
    [checkpoints.gpt2(), checkpoints.gptj(), checkpoints.opt()],
    ids=lambda c: c.model_type,
)
def test_a_pickled_checkpoint(config, zipped, tmp_path):
    expected = logits(checkpoints.write(tmp_path, config, torch.float16))
    torch.save(
        take_tensors(tmp_path),
        tmp_path / "pytorch_model.bin",
        _use_new_zipfile_serialization=zipped,
    )
    assert np.array_equal(logits(tmp_path), expected)


def test_pickled_shards_of_views_and_parameters(tiny, editable):
    tensors = take_tensors(editable)
    for index, (name, tensor) in enumerate(tensors.items()):
        if tensor.ndim == 2:  # transposed in memory, or in the middle of a larger storage
            view = (
                tensor.T.contiguous().T
                if index % 2
                else tensor.repeat(2, 2)[len(tensor) :, : tensor.shape[1]]
            )
            tensors[name] = torch.nn.Parameter(view)
    files = {name: f"pytorch_model-{index % 3}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save(
            {n: t for n, t in tensors.items() if files[n] == file},
            editable / file,
            pickle_protocol=4,
        )
    (editable / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert np.array_equal(logits(editable), logits(tiny))


@pytest.mark.parametrize("fix", ["a-fix.safetensors", "z-fix.safetensors"])
def test_the_index_decides_between_two_copies_of_a_tensor(tiny, editable, fix):
    tensors, name, old = take_tensors(editable), "model.norm.weight", "model-1.safetensors"
    save_file({name: tensors[name]}, editable / fix)
    save_file(tensors | {name: -tensors[name]}, editable / old)
    index, places = editable / "model.safetensors.index.json", dict.fromkeys(tensors, old)
    index.write_text(json.dumps({"weight_map": places | {name: fix}}))
    assert np.array_equal(logits(editable), logits(tiny))

    del places[name]
    edit_json(index, weight_map=places | {"another": fix})
    with pytest.raises(ModelError, match=r"model\.norm\.weight is in both .* Name the right file"):
        LLM(editable)


def test_the_split_layout_with_mixed_types(editable, tmp_path):
    def mix(tensors):
        tensors |= {name: t.bfloat16() for name, t in tensors.items() if "mlp" in name}

    checkpoints.edit_tensors(editable, mix)
    assert np.array_equal(logits(as_split(editable, tmp_path / "split")), logits(editable))


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 0), (2, 1), (2, 0)])
def test_metas_shards(meta_source, tmp_path, shards, embedding_axis):
    folder = as_meta_shards(meta_source, tmp_path / "7b", shards, embedding_axis)
    (tmp_path / "tokenizer.model").write_bytes(layouts.sentencepiece_model())
    assert np.array_equal(logits(folder), logits(meta_source))


def test_metas_scaled_rope(meta_source, tmp_path):
    source = shutil.copytree(meta_source, tmp_path / "source")
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    edit_json(source / "config.json", rope_parameters=rope, max_position_embeddings=131_072)
    folder = as_meta_shards(source, tmp_path / "8b")
    edit_json(folder / "params.json", use_scaled_rope=True, rope_theta=5e5)
    shutil.copy(source / "tokenizer.json", folder)
    reference = checkpoints.reference_logprobs(source, TOKENS)
    assert abs(checkpoints.log_softmax(logits(folder)) - reference).max() < 1e-4


@pytest.mark.parametrize(
    ("lost", "message"), [("00", r"has no consolidated\.00"), ("01", "no file of it is missing")]
)
def test_a_missing_shard_of_metas(meta_source, tmp_path, lost, message):
    (as_meta_shards(meta_source, tmp_path) / f"consolidated.{lost}.pth").unlink()
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_a_checkpoint_that_two_ranks_wrote(distributed, meta_source):
    assert len(list(distributed.glob("*.distcp"))) == 2
    assert np.array_equal(logits(distributed), logits(meta_source))


def test_no_layout_needs_torch(distributed, tiny, tmp_path):
    script = (
        "import sys, headstart; [*map(headstart.LLM, sys.argv[1:])]; print('torch' in sys.modules)"
    )
    folders = distributed, as_split(tiny, tmp_path)
    assert subprocess.check_output([sys.executable, "-c", script, *folders]) == b"False\n"


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused(editable, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(editable / "ran"),)

    tensors = take_tensors(editable) | {"trap": Trap()}
    torch.save(tensors, editable / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelError, match=r"pytorch_model\.bin names 'posix\.mkdir'.*allow-list"):
        LLM(editable)
    assert not (editable / "ran").exists()


def test_a_tensor_that_claims_more_than_its_data(editable):
    tensors = take_tensors(editable) | {"lm_head.weight": torch.ones(1).expand(2**20, 2**20)}
    torch.save(tensors, editable / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"lm_head\.weight is larger than its data"):
        LLM(editable)


def test_a_split_index_cannot_point_outside_its_folder(tiny, tmp_path):
    edit_json(
        as_split(tiny, tmp_path) / "pytorch_model.bin/key_to_filename.json", a="../config.json"
    )
    with pytest.raises(ModelError, match="files in the same folder"):
        LLM(tmp_path)
