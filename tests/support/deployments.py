"""Deployments as their owners have them, and clients that read as the old ones do."""

import json
import shutil
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import requests
from serving import launched

STREAMING = """\
minWorkers: 2
maxWorkers: 8  # raised to cure the slow first token
maxBatchDelay: 20
responseTimeout: 1080
batchSize: 4

handler:
    model_checkpoint_dir: "llama-2-13b-split"
    amp: "bf16"
    tp_degree: 6
    max_length: 100

micro_batching:
    micro_batch_size: 2
    parallelism:
        preprocess: 2
        inference: 1
        postprocess: 2
"""

CHAT = """\
minWorkers: 1
maxWorkers: 1
maxBatchDelay: 200
responseTimeout: 300
batchSize: 8
parallelType: "tp"
deviceType: "gpu"
continuousBatching: true

torchrun:
    nproc-per-node: 2

handler:
    converted_ckpt_dir: "checkpoint"
    tokenizer_path: "tokenizer.model"
    model_args_path: "model_args.json"
    max_new_tokens: 50
    temperature: 0.6
    top_p: 0.9
    manual_seed: 40
    mode: "chat"
"""

DJL = """\
engine=Python
option.entryPoint=djl_python.transformers-neuronx
option.model_id=openai-community/gpt2
option.batch_size=2
option.tensor_parallel_degree=2
option.n_positions=512
option.dtype=fp16
option.model_loading_timeout=600
option.enable_streaming=false
"""


def write_archive(folder, config, name=None, version="1.0", archiver="0.9.0"):
    """With a handler that would leave a mark, were it ever run."""
    (folder / "MAR-INF").mkdir(parents=True)
    model = {
        "modelName": name or folder.name,
        "modelVersion": version,
        "handler": "handler.py",
        "configFile": "model-config.yaml",
    }
    manifest = {"runtime": "python", "model": model, "archiverVersion": archiver}
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
    (folder / "model-config.yaml").write_text(config)
    (folder / "handler.py").write_text("raise SystemExit('The handler was run')")
    return folder


def pack(folder, path):
    """A .mar, or a .tar.gz with everything in one folder, as torch-model-archiver makes them."""
    if path.suffix == ".mar":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for each in folder.rglob("*"):
                archive.write(each, each.relative_to(folder))
    else:
        with tarfile.open(path, "w:gz") as archive:
            archive.add(folder, folder.name)
    shutil.rmtree(folder)
    return path


@contextmanager
def file_server(folder):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def torchserve(folder, *flags, **options):
    return launched("--model-store", "model_store", "--port", 0, *flags, cwd=folder, **options)


def chunks(url, **request):
    with requests.post(url, stream=True, **request) as response:
        assert response.status_code == 200, response.text
        assert response.headers["Transfer-Encoding"] == "chunked"
        return [chunk.decode() for chunk in response.iter_content(chunk_size=None)]


def objects(url, **request):
    return [json.loads(chunk) for chunk in chunks(url, **request)]


def assert_refused(response, status, kind, message=""):
    body = response.json()
    assert (response.status_code, body["code"], body["type"]) == (status, status, kind)
    assert message in body["message"]
