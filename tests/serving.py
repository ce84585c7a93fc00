"""The real server, in a process of its own on a free loopback port."""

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


@contextmanager
def running_server(model, *flags):
    with tempfile.NamedTemporaryFile("w") as log:
        command = [*HEADSTART, "serve", str(model), "--port", "0", *flags]
        process = subprocess.Popen(command, stderr=log)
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
        assert "Traceback" not in read_log(), read_log()
