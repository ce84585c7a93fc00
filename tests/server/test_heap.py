"""Memory that a request has freed goes back to the system."""

import platform
import re
from pathlib import Path

import pytest
from serving import complete, running_server, serving_with, wait_until

# Every hundredth piece stays, so that the heap cannot shrink from its end.
PLUGIN = """
kept = []

def fragment(token_ids, logits):
    pieces = [b"x" * 50_000 for _ in range(4000)]
    kept.extend(pieces[99::100])
    return logits
"""


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_a_fragmented_heap_is_trimmed(tiny, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    command = serving_with("headstart.server.heap._SECONDS_BETWEEN_TRIMS", 0.1)
    flag, variables = "--plugin=plugin:fragment", {"PYTHONPATH": tmp_path}
    with running_server(tiny, flag, variables=variables, command=command) as server:
        before = megabytes(server, "VmRSS")
        complete(server, max_tokens=1, extra_body={"logits_processors": ["fragment"]})
        assert megabytes(server, "VmHWM") > before + 150
        wait_until(lambda: megabytes(server, "VmRSS") < before + 50)
