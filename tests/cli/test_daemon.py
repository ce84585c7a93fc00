"""--start and --stop, and the files under logs/."""

import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
from serving import HEADSTART, assert_fails, run, wait_until

START = "--start", "--model-store", ".", "--port", "0", "--disable-token-auth"
# The usual pid file is left alone, since the developer may have a server running.
PATCHED = """
import headstart.cli.daemon, headstart.server.logs, os
headstart.cli.daemon._PID_FOLDER = os.getcwd()
headstart.server.logs._MAX_FILE_BYTES = 2000
headstart.cli.main()
"""


def test_a_detached_server_keeps_bounded_private_logs_and_stops_from_anywhere(tmp_path):
    def serve(*flags, home):
        (folder := tmp_path / home).mkdir(exist_ok=True)
        variables = dict.fromkeys(("TMPDIR", "HOME", "XDG_RUNTIME_DIR"), str(folder))
        environment = os.environ | variables | {"HEADSTART_PID_FILE": ""}
        command = sys.executable, "-c", PATCHED, "serve", *flags
        options = {"capture_output": True, "text": True, "timeout": 60, "umask": 0o022}
        return subprocess.run(command, cwd=tmp_path, env=environment, **options)

    (logs := tmp_path / "logs").mkdir()
    (logs / "access_log.log").touch(0o644)
    started = serve(*START, home="one")
    try:
        assert started.returncode == 0, started.stderr
        url = re.search(r"Inference API at (\S+)", started.stderr)[1]
        with requests.Session() as session:
            for number in range(150):
                session.get(f"{url}/predictions/m{number}?token=SECRET")
    finally:
        assert "has stopped" in serve("--stop", home="another").stdout
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{url}/ping")

    def text_of(name):
        return "".join(each.read_text() for each in sorted(logs.glob(f"{name}*"), reverse=True))

    def processes_here():
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)]

    wait_until(lambda: not processes_here())  # the log's writer outlives the server, and rotates
    assert len(list(logs.glob("ts_log*"))) == 6
    line = r"(?m)^[\d:T,-]+ - id=.* path=/predictions/m(\d+) status=404 total_ms=[\d.]+$"
    numbers = [int(each) for each in re.findall(line, text_of("ts_log"))]
    assert numbers == list(range(numbers[0], 150)) and numbers[0] > 0
    assert '"GET /predictions/m149 HTTP/1.1" 404' in text_of("access_log")
    assert "SECRET" not in text_of("")
    assert {stat.S_IMODE(each.stat().st_mode) for each in logs.iterdir()} == {0o600}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_start_says_why_though_the_logs_disk_is_full(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/ts_log.log").symlink_to("/dev/full")
    failed = run("serve", *START, "--models", "absent", cwd=tmp_path)
    assert_fails(failed, "Model not found at: absent")
    assert failed.stderr.count(b"No space left on device") == 1


def test_a_failed_start_says_why_though_the_server_is_killed(tmp_path):
    (tmp_path / "fatal.py").write_text("import os\nos.kill(os.getpid(), 9)")
    failed = run("serve", *START, "--plugin", "fatal:plugin", cwd=tmp_path)
    assert_fails(failed, f"as it started: {signal.strsignal(9)}")


def test_a_flag_may_name_standard_input(tiny, tmp_path):
    flags = "--start", "--port=0", "--api-key-file=/dev/stdin"
    started = run("serve", tiny, *flags, input=b"a-secret\n", cwd=tmp_path)
    try:
        url = re.search(r" at (\S+/v1)", started.stderr.decode())[1] + "/models"
        assert requests.get(url).status_code == 401
        assert requests.get(url, headers={"Authorization": "Bearer a-secret"}).ok
    finally:
        assert b"has stopped" in run("serve", "--stop").stdout


def test_a_start_with_standard_input_closed(tiny, tmp_path):
    command = "sh", "-c", '"$@" <&-', "sh", *HEADSTART, "serve", tiny, "--start", "--port=0"
    started = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    try:
        assert requests.get(re.search(r" at (\S+)/v1", started.stderr)[1] + "/health").ok
    finally:
        run("serve", "--stop")


def test_a_pid_file_that_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADSTART_PID_FILE", str(tmp_path / "absent/pid"))
    assert_fails(run("serve", *START, cwd=tmp_path), "Set HEADSTART_PID_FILE to another")
    assert b"not currently running" in run("serve", "--stop").stdout
