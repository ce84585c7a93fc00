"""Headstart in the place of llama-server and of peer_worker.py, which take long to install."""

import json
import os
import sys

import numpy as np


def install(folder, model):
    """Lays out `folder` as install-peers.sh does, with each of its steps marked as done."""
    (folder / "done").mkdir()
    for step in ("packages", "llama.cpp", model.name):
        (folder / "done" / step).touch()
    for name, role in {"llama.cpp/bin/llama-server": "server", "venv/bin/python": "worker"}.items():
        (path := folder / name).parent.mkdir(parents=True)
        path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" {role} "{model}" "$@"\n')
        path.chmod(0o755)
    return folder


def server(model, *flags):
    command = [sys.executable, "-m", "headstart", "serve", model, "--plugin=user_code:slowly"]
    os.execv(sys.executable, [*command, *flags[flags.index("--host") :]])


def worker(model, script, job, weights, threads):
    from headstart import LLM

    if job.startswith("score"):
        tokens, path = json.load(sys.stdin)
        with LLM(model) as llm:
            np.save(path, llm.logits(tokens))
    else:
        for line in sys.stdin:
            _, new_tokens = json.loads(line)
            print(json.dumps([[0.1, 0.2], new_tokens, 0]), flush=True)


if __name__ == "__main__":
    {"server": server, "worker": worker}[sys.argv[1]](*sys.argv[2:])
