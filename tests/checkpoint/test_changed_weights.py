"""The model that answers is the one in the files, or the one that was loaded: never a mixture."""

import os
import shutil
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import checkpoints
import numpy as np
import pytest
from deployments import pack, write_archive

from headstart import LLM, EngineError, ModelError
from headstart.backends.cpu.backend import CpuBackend
from headstart.checkpoint import fingerprints
from headstart.checkpoint.base import Source
from headstart.checkpoint.layouts import open_checkpoint
from headstart.loader.compiling import compile_artifact
from headstart.settings import Settings

TOKENS = checkpoints.random_tokens(70)


def scribble(path):
    """In place, over all but its two ends, and with the time that it had."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(10_000)
        file.write(bytes(before.st_size - 20_000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = pytest.mark.parametrize("change", [scribble, lambda path: os.truncate(path, 0)])


@CHANGES
def test_a_loaded_checkpoint_may_be_overwritten(editable, llm, change):
    with LLM(editable) as loaded:
        change(editable / "model.safetensors")
        assert np.array_equal(loaded.logits(TOKENS), llm.logits(TOKENS))


def test_a_checkpoint_that_changes_while_it_loads_is_refused(editable, monkeypatch):
    monkeypatch.setattr(CpuBackend, "warm_up", lambda _: scribble(editable / "model.safetensors"))
    with pytest.raises(ModelError, match="changed while it was being read"):
        LLM(editable)


@CHANGES
def test_an_overwritten_artifact_stops_the_engine_before_it_caches(tiny, tmp_path, llm, change):
    compile_artifact(path := tmp_path / "a", open_checkpoint(tiny, Source("")), Settings())
    with LLM(path, cache_dir=tmp_path) as loaded:
        path.chmod(0o600)
        path = path.rename(tmp_path / "b")
        assert np.array_equal(loaded.logits(TOKENS[:1]), llm.logits(TOKENS[:1]))
        change(path)
        with pytest.raises(EngineError, match=r"artifact was overwritten.*rename"):
            loaded.logits(TOKENS)
    assert len(list(tmp_path.glob("pages/*.page"))) == 1


@pytest.fixture
def deployed(tiny, tmp_path, caplog):
    folder = write_archive(tmp_path / "m", "handler: {model_path: weights}")
    weights = shutil.copytree(tiny, folder / "weights") / "model.safetensors"

    def load(model=folder):
        caplog.clear()
        with caplog.at_level("INFO"), LLM(model) as llm:
            return llm.logits(TOKENS).tolist(), "Using the packed" in caplog.text

    return SimpleNamespace(
        folder=folder, weights=weights, packed=folder / "packed.headstart", load=load
    )


def test_packed_weights_follow_the_content_of_their_source(deployed, monkeypatch):
    os.utime(deployed.weights, (0, 0))
    old, _ = deployed.load()
    with monkeypatch.context() as patch:
        if deployed.weights.stat().st_ctime_ns % 10**9:  # so untouched files need not be read
            patch.delattr(fingerprints, "checksums")
        assert deployed.load() == (old, True)
    deployed.weights.touch()
    assert deployed.load() == (old, True)

    checkpoints.edit_tensors(
        deployed.weights.parent, lambda each: each["model.norm.weight"].add_(1)
    )
    os.utime(deployed.weights, (0, 0))
    new, _ = deployed.load(deployed.weights.parent)
    assert deployed.load() == (new, False)
    assert new != old


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o600), (0o700, 0o644, 0o600)],
)
def test_packed_weights_are_as_private_as_their_source(deployed, folder_mode, file_mode, expected):
    with tempfile.TemporaryDirectory(dir="/tmp") as public:  # unlike tmp_path, anyone can reach it
        os.chmod(public, 0o755)  # noqa: PTH101
        folder = shutil.copytree(deployed.folder, Path(public, "m"))
        weights = folder / deployed.weights.relative_to(deployed.folder)
        weights.parent.chmod(folder_mode)
        weights.chmod(file_mode)
        deployed.load(folder)
        assert stat.S_IMODE((folder / deployed.packed.name).stat().st_mode) == expected


def test_an_archives_packed_weights_are_private(deployed, tmp_path):
    deployed.load(pack(deployed.folder, tmp_path / "m.mar"))
    (packed,) = tmp_path.rglob("*.headstart")
    assert stat.S_IMODE(packed.stat().st_mode) == 0o600


def test_packed_weights_that_another_user_could_have_written_are_made_again(deployed):
    logits, _ = deployed.load()
    deployed.packed.chmod(0o666)
    assert [deployed.load(), deployed.load()] == [(logits, False), (logits, True)]
    if os.geteuid() == 0:
        os.chown(deployed.packed, 12345, -1)
        assert deployed.load() == (logits, False)
