"""Downloading, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import checkpoints
import layouts
import pytest
import torch
from serving import HEADSTART

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves tmp_path/owner/NAME as the model owner/NAME, and notes the paths asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
            folder = tmp_path.joinpath(*parts[:2])
            if len(parts) < 2 or not folder.is_dir():
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            if self.path.startswith("/api/"):
                names = [{"rfilename": path.name} for path in folder.iterdir()]
                info = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": names}
                return self.reply(200, json.dumps(info).encode(), {})
            body = (folder / parts[-1]).read_bytes()
            etag = hashlib.sha256(body).hexdigest()
            return self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": etag})

        do_HEAD = do_GET  # noqa: N815

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def run(*arguments):
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        return subprocess.run(
            [*HEADSTART, *arguments], env=os.environ | variables, capture_output=True, text=True
        )

    def generate(model):
        return run("generate", model, "Hi", "--chat", "--max-tokens=9", "--seed=0")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.generate, server.run = [], generate, run
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_an_unfinished_download_resumes(hub, tmp_path):
    folder = checkpoints.write(tmp_path / "owner/tiny", checkpoints.llama(), max_shard_size="300KB")
    (folder / "pytorch_model.bin").write_text("not wanted")
    expected = hub.generate(str(folder)).stdout
    assert hub.generate("owner/tiny").stdout == expected != ""
    assert not any("pytorch_model" in path for path in hub.asked)

    hub.asked.clear()
    assert hub.generate("owner/tiny").stdout == expected
    assert hub.asked == []

    max((tmp_path / "cache").glob("*/snapshots/*/*.safetensors")).unlink()
    assert hub.generate("owner/tiny").stdout == expected


def test_an_unknown_model(hub):
    done = hub.generate("owner/absent")
    assert done.returncode == 1
    assert "'owner/absent' is neither a folder nor a model on the Hugging Face hub" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    folder = checkpoints.write(tmp_path / "owner/other", checkpoints.llama())
    checkpoints.edit_json(folder / "config.json", model_type="mamba")
    assert "architecture 'mamba'" in hub.generate("owner/other").stderr
    assert not any("safetensors" in path for path in hub.asked)


def test_pickled_weights_of_a_revision(hub, tmp_path):
    folder = checkpoints.write(tmp_path / "owner/old", checkpoints.opt())
    torch.save(layouts.take_tensors(folder), folder / "pytorch_model.bin")
    (deployment := tmp_path / "deployment").mkdir()
    (deployment / "serving.properties").write_text("option.model_id=owner/old\noption.revision=v2")
    assert "not yet downloaded" in hub.run("info", deployment).stdout
    assert not any("pytorch_model" in path for path in hub.asked)
    assert hub.generate(deployment).stdout == hub.generate(folder).stdout != ""
    assert "/owner/old/resolve/v2/config.json" in hub.asked
