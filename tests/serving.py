"""The real server, in a process of its own on a free loopback port."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai

HEADSTART = [sys.executable, "-m", "headstart"]
MESSAGES = [{"role": "user", "content": "héllo"}]


@contextmanager
def running_server(model, *flags, cwd=None, expect_traceback=False):
    with tempfile.NamedTemporaryFile("w") as log:
        command = [*HEADSTART, "serve", str(model), "--port", "0", *flags]
        process = subprocess.Popen(command, stderr=log, cwd=cwd)
        read_log = Path(log.name).read_text
        try:
            while not (found := re.search(r"Serving .* at (http://\S+:(\d+)/v1)", read_log())):
                assert process.poll() is None, read_log()
                time.sleep(0.05)
            with openai.OpenAI(base_url=found[1], api_key="none", max_retries=0) as client:
                yield SimpleNamespace(
                    client=client, port=int(found[2]), model=str(model), process=process
                )
        finally:
            process.terminate()
            process.wait(60)
        assert ("Traceback" in read_log()) == expect_traceback, read_log()


def complete(server, prompt="An object", **options):
    return server.client.completions.create(model=server.model, prompt=prompt, **options)


def chat(server, messages=MESSAGES, **options):
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def fetch(server, path, body=None, content_type="application/json"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, body, {"Content-Type": content_type}
    )
    with connection.getresponse() as response:
        return response.status, response.read()


def post(server, path, **body):
    status, reply = fetch(server, path, body)
    assert status == 200, reply
    return json.loads(reply)


def refusal(server, path, **body):
    status, reply = fetch(server, path, body)
    assert status == 400, reply
    return json.loads(reply)["error"]
