import json
import os
import re
import signal
import socket
import subprocess
import sys
from typing import get_args

import pytest
from serving import HEADSTART, assert_fails, run, running_server

from headstart.cli.serve import _Handler
from headstart.deployment.base import HandlerName
from headstart.server.protocols.handlers.table import HANDLERS


def test_help_imports_nothing_heavy():
    script = "import sys, headstart.cli.app; "
    script += "print({'numpy', 'fastapi', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"
    assert b"serve" in run("--help").stdout


def test_generate_prints_the_librarys_answer(tiny, llm):
    flags = ["--max-tokens", 30, "--seed", 1, "--top-k", 9, "--temperature", 0.8]
    options = {"max_tokens": 30, "seed": 1, "top_k": 9, "temperature": 0.8}
    printed = run("generate", tiny, "An object", *flags).stdout.decode()
    assert printed == llm.generate("An object", **options).text + "\n"
    printed = run("generate", tiny, "-", "--chat", *flags, input=b"Hi").stdout.decode()
    assert printed == llm.chat([{"role": "user", "content": "Hi"}], **options).text + "\n"


def test_chat_keeps_its_history_and_obeys_commands(tiny, llm):
    def said(*texts):
        roles = ["system", *["user", "assistant"] * 2]
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return llm.chat(messages, max_tokens=9, seed=1)

    first = said("Be brief.", "Hi")
    second = said("Be brief.", "Hi", first.text, "a\nb")
    lines = ["Hi", "", "Oops", "/undo", '"""', "a", "b", '"""', "/retry", "/what", "/reset", "Hi"]
    flags = "--system", "Be brief.", "--max-tokens", 9, "--seed", 1
    done = run("chat", tiny, *flags, input="\n".join([*lines, "/exit", "unread"]).encode())
    replies = [first, said("Be brief.", "Hi", first.text, "Oops"), second, second, first]
    printed = "".join(f"{reply.text}\n" for reply in replies)
    assert done.stdout.decode() == re.sub("[\0-\b\v-\x1f\x7f-\x9f]", "", printed)
    counts = re.findall(
        rb"First token in [\d.]+ s \((\d+) prompt tokens.* (\d+) tokens", done.stderr
    )
    assert [(int(prompt), int(output)) for prompt, output in counts] == [
        (reply.prompt_tokens, len(reply.token_ids)) for reply in replies
    ]
    assert (done.returncode, b"/reset  forget" in done.stderr) == (0, True)


def test_chat_outlives_a_full_context_and_an_overlong_message(tiny):
    lines = ["Hello there"] * 5 + ["word " * 200, "Hi"]
    done = run("chat", tiny, "--context", 100, "--max-tokens", 9, input="\n".join(lines).encode())
    assert re.search(rb"(?s)no longer fit.*context holds 100.*First token", done.stderr)
    assert (done.returncode, done.stderr.count(b"First token")) == (0, 6)
    assert_fails(run("chat", tiny, "--top-p", 2, input=b""), "top_p is 2")


def test_a_prompt_that_is_not_utf_8(tiny):
    assert_fails(run("generate", tiny, "-", input=b"caf\xe9"), "not UTF-8")


def test_a_signal_while_loading_is_a_clean_exit(editable):
    (editable / "config.json").unlink()
    os.mkfifo(editable / "config.json")  # so that the load waits for a writer, then for data
    process = subprocess.Popen([*HEADSTART, "serve", editable, "--port", "0"])
    with (editable / "config.json").open("w"):
        process.terminate()
    assert process.wait(60) == 0


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails(run("serve", tiny, "--port", port), f"Port {port} on 127.0.0.1 is already in")


def test_a_failed_start_names_its_cause(editable):
    assert_fails(run("serve", editable, "--port", 0, "--threads", 0), "threads is 0")
    (editable / "model.safetensors").write_bytes(b"")
    assert_fails(run("serve", editable, "--port", 0), "truncated")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_requests_finish(tiny, number):
    with running_server(tiny) as server:
        chunks = server.client.completions.create(
            model="", prompt="a", max_tokens=1000, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        server.process.send_signal(number)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_the_flag_offers_every_handler():
    assert get_args(_Handler) == get_args(HandlerName) == tuple(HANDLERS)


def test_info_lines_up_its_settings_whatever_their_length(tiny, tmp_path):
    flags = "--cache-dir", tmp_path / "a-folder-with-a-long-name"
    settings = json.loads(run("info", tiny, *flags, "--json").stdout)["settings"]
    lines = run("info", tiny, *flags).stdout.decode().partition("Settings\n")[2].splitlines()
    assert [line.split(maxsplit=2) for line in lines] == [
        [name, "none" if each["value"] is None else str(each["value"]), each["from"]]
        for name, each in settings.items()
    ]
    assert len({re.match(r" +\S+ +\S+ +", line).end() for line in lines}) == 1
