"""What is unpacked: who may read it, and that it does not outlast its process for long."""

import os
import shutil
import stat
import subprocess
import sys

import pytest
from deployments import pack, write_archive

from headstart import LLM
from headstart.deployment.archives import unpack
from headstart.scratch import scratch_folder

HOLD = """
from headstart.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "weights").touch()
    print(folder, flush=True)
    input()
"""


def test_the_next_start_removes_what_a_killed_one_left(tiny, tmp_path, monkeypatch):
    archive = pack(
        write_archive(tmp_path / "m", f"handler: {{model_path: {tiny}}}"), tmp_path / "m.mar"
    )
    temporary = tmp_path / "tmp"
    (temporary / "headstart-of-the-user/files").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
        held = temporary / other.stdout.readline().strip()
        with scratch_folder() as first, scratch_folder():
            assert first.exists() and (held / "weights").exists()
        other.kill()
    assert (held / "weights").exists()
    LLM(archive).close()
    assert [each.name for each in temporary.iterdir()] == ["headstart-of-the-user"]


def unpacked_modes(tmp_path, name, mode, group=-1):
    archive = pack(write_archive(tmp_path / "m", ""), tmp_path / name)
    archive.chmod(mode)
    os.chown(archive, -1, group)
    umask = os.umask(0o022)
    try:
        with scratch_folder() as folder:
            unpack(archive, folder)
            return {stat.filemode(each.stat().st_mode) for each in folder.rglob("*")}
    finally:
        os.umask(umask)


@pytest.mark.parametrize(
    ("name", "mode", "files"),
    [
        ("m.mar", 0o600, "-rw-------"),
        ("m.tar.gz", 0o440, "-r--r-----"),
        ("m.mar", 0o777, "-rw-r--r--"),
    ],
)
def test_unpacked_files_are_no_more_open_than_their_archive(tmp_path, name, mode, files):
    assert unpacked_modes(tmp_path, name, mode) == {files, "drwx------"}


def test_weights_packed_from_a_private_archive_are_private(tiny, tmp_path):
    folder = write_archive(tmp_path / "m", "handler: {model_path: weights}")
    shutil.copytree(tiny, folder / "weights")
    (archive := pack(folder, tmp_path / "m.mar")).chmod(0o600)
    LLM(archive).close()
    assert stat.filemode((tmp_path / "m.mar.headstart").stat().st_mode) == "-rw-------"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to any group")
def test_what_one_group_may_read_does_not_pass_to_another(tmp_path):
    assert unpacked_modes(tmp_path, "m.mar", 0o640, group=4321) == {"-rw-------", "drwx------"}
