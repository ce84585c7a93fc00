"""Skimming on every protocol and command, against what the library gives."""

import json
import re
import socket
from dataclasses import asdict

import pytest
import requests
from long_texts import BUDGET, FACT, PROMPT, QUESTION, TEXT, asking
from serving import (
    assert_fails,
    chat,
    complete,
    fetch,
    post,
    refusal,
    run,
    running_server,
    wait_until,
)

from headstart import LLM

GREEDY = {"max_tokens": 4, "temperature": 0}
FLAGS = f"--skim={BUDGET}", "--skim-model=bm25"
HANDLERS = "text", "text-json", "opt", "neuron-batching", "llama", "vllm", "djl-neuron", "lmi"


@pytest.fixture(scope="module")
def library(tiny):
    with LLM(tiny, skim=BUDGET, skim_model="bm25") as llm:
        yield llm


@pytest.fixture(scope="module")
def store(tiny, tmp_path_factory):
    """A model for each handler, under that handler's name."""
    folder = tmp_path_factory.mktemp("store")
    for name in HANDLERS:
        limits = {"max_length": 4 if name == "text" else 600, "max_new_tokens": 4}
        config = {"handler": {"model_path": str(tiny), **limits}, "headstart": {"handler": name}}
        (folder / name).mkdir()
        (folder / name / "model-config.yaml").write_text(json.dumps(config))
    flags = "--model-store=.", "--dt", "--kv-tokens=4096", "--max-request-memory=20MB", *FLAGS
    with running_server(f"--models={','.join(HANDLERS)}", *flags, cwd=folder) as server:
        server.model = "text"
        yield server


def as_json(skim):
    return json.loads(json.dumps(asdict(skim)))


def metric(server, name):
    text = fetch(server, "/metrics")[1].decode()
    return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.M)))


def test_a_chat_reports_what_it_skipped(store, library):
    expected = library.chat(asking(QUESTION), documents=[TEXT], skim=100, **GREEDY)
    skipped, before = expected.skim.skipped_tokens, metric(store, "headstart:skipped_tokens_total")
    extra = {"documents": [TEXT], "skim": 100, "return_timings": True}
    headers = {"X-Request-Id": "skimmed"}
    reply = chat(store, asking(QUESTION), extra_body=extra, extra_headers=headers, **GREEDY)
    assert (reply.choices[0].message.content, reply.skim) == (expected.text, as_json(expected.skim))
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert reply.usage.prompt_tokens_details.skipped_tokens == skipped
    assert reply.timings["skim_ms"] > 0
    assert metric(store, "headstart:skipped_tokens_total") == before + skipped
    wait_until(lambda: "id=skimmed" in store.log())
    fields = dict(re.findall(r"(\w+)=(\S+)", re.search("id=skimmed.*", store.log())[0]))
    assert int(fields["skipped_tokens"]) == skipped
    assert float(fields["first_token_ms"]) > float(fields["skim_ms"]) > 0
    assert "Skarvik" not in store.log()


def test_a_stream_reports_in_its_first_chunk(store, library):
    first, *rest = chat(store, asking(), stream=True, **GREEDY)
    assert first.choices
    assert first.skim == as_json(library.chat(asking(), **GREEDY).skim)
    assert not any(hasattr(chunk, "skim") for chunk in rest)


def test_several_prompts_with_several_outputs(store, library):
    expected = library.generate([PROMPT, "Short."], **GREEDY)
    reply = complete(store, [PROMPT, "Short."], n=2, **GREEDY)
    assert [each.text for each in reply.choices[::2]] == [each.text for each in expected]
    assert reply.skim == [as_json(each.skim) for each in expected]
    assert reply.usage.prompt_tokens_details.skipped_tokens == expected[0].skim.skipped_tokens


@pytest.mark.parametrize("off", [0, False])
def test_a_request_that_turns_it_off_gets_no_word_of_it(store, off):
    body = {"model": "text", "prompt": "a", "skim": off, "return_timings": True} | GREEDY
    response = requests.post(f"{store.url}/v1/completions", json=body)
    assert response.ok
    assert not re.search("skim|skipped", response.text + str(response.headers))


def test_routes_that_need_the_whole_prompt(store, library):
    prompt = f"{TEXT[5500:6500]}\n\n{QUESTION}"
    whole, body = len(library.tokenize(prompt)), {"model": "text", "prompt": prompt}
    assert post(store, "/tokenize", **body)["count"] == whole
    for path, more in {
        "/v1/logits": {},
        "/v1/score": {"continuations": [[5]]},
        "/v1/prefill": {},
        "/v1/completions": {"echo": True},
    }.items():
        assert post(store, path, **body, **more)["usage"]["prompt_tokens"] >= whole
        assert refusal(store, path, **body, **more, skim=50)["param"] == "skim"
    assert refusal(store, "/v1/completions", **body, skim_model="a/b")["param"] == "skim_model"
    counted = post(store, "/tokenize", model="text", messages=asking("b"), documents=["a"])
    assert counted["tokens"] == library.tokenize(asking("a\n\nb"))


def test_an_old_client_gets_its_whole_prompt_back_and_a_report_in_headers(store, library):
    expected, sent = library.generate(PROMPT, **GREEDY), f"\n  {PROMPT}\n"
    response = requests.post(f"{store.url}/predictions/text", data=sent.encode())
    assert response.content.decode() == PROMPT + expected.text
    assert int(response.headers["X-Skipped-Tokens"]) == expected.skim.skipped_tokens
    spans = json.loads(response.headers["X-Skim"])["spans"]
    assert [sent[each["start"] : each["end"]] for each in spans] == [
        PROMPT[each.start : each.end] for each in expected.skim.spans
    ]


def test_an_echo_has_the_special_tokens_that_it_has_without_skimming(store):
    prompt = f"<s>{TEXT[5800:6500]}\n\n{QUESTION}</s>"
    for handler, echo in {"text": prompt[3:-4], "djl-neuron": f"<s>{prompt}"}.items():
        for skim in (0, 60):
            options = {"skim": skim, "stream": False} | GREEDY
            body = {"inputs": prompt, "parameters": options}
            body = {"prompt": prompt} | options if handler == "text" else body
            response = requests.post(f"{store.url}/predictions/{handler}", json=body)
            assert ("X-Skim" in response.headers) == bool(skim)
            reply = response.content.decode()
            assert (
                reply if handler == "text" else json.loads(reply)[0]["generated_text"]
            ).startswith(echo)


@pytest.mark.parametrize("handler", HANDLERS)
def test_every_handler_skims_as_a_request_asks(store, library, handler):
    expected = library.generate(QUESTION, documents=[TEXT], skim=100, **GREEDY)
    options = {"skim": 100, "documents": [TEXT], "stream": False} | GREEDY
    is_djl = handler in ("djl-neuron", "lmi")
    body = {"inputs": QUESTION, "parameters": options} if is_djl else {"prompt": QUESTION} | options
    response = requests.post(f"{store.url}/predictions/{handler}", json=body)
    shown = response.content.decode()
    assert response.ok, shown
    assert expected.text in shown or json.dumps(expected.text, ensure_ascii=False)[1:-1] in shown
    assert FACT not in shown
    assert json.loads(response.headers["X-Skim"]) | {"question": QUESTION} == as_json(expected.skim)


def test_details_dialogs_and_envelopes(store, library):
    expected = library.generate(PROMPT, **GREEDY)
    parameters = {"details": True, "return_full_text": True} | GREEDY
    reply = post(store, "/predictions/lmi", inputs=PROMPT, parameters=parameters)
    assert reply["generated_text"] == PROMPT + expected.text
    assert reply["details"]["skim"] == as_json(expected.skim)
    reply = post(store, "/predictions/llama", mode="chat", dialog=asking(), stream=False)
    assert reply["ids"] == library.chat(asking(), **GREEDY).token_ids
    body = {"instances": [PROMPT] * 28}  # whose spans would overflow a header
    response = requests.post(f"{store.url}/v1/models/text:predict", json=body)
    assert response.json() == {"predictions": [PROMPT + expected.text] * 28}
    assert int(response.headers["X-Skipped-Tokens"]) == 28 * expected.skim.skipped_tokens
    assert [*json.loads(response.headers["X-Skim"])[15]] == ["skipped_tokens", "read_whole"]
    status, reply = fetch(store, "/predictions/text", f"{TEXT}\n\nTranslate this.".encode(), "")
    assert (status, b"It was not skimmed" in reply) == (400, True)


def test_skimming_needs_room_in_the_ledger(store):
    """The body alone would fit beside the slow client's."""
    body = {"model": "text", "prompt": QUESTION, "documents": [TEXT * 10]} | GREEDY
    with socket.create_connection(("127.0.0.1", store.port)) as slow:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n"
        slow.sendall(head.encode() + b" " * 800_000)
        wait_until(lambda: metric(store, "headstart:reserved_bytes") > 2**21)
        status, reply = fetch(store, "/v1/completions", body)
        assert (status, b"--max-request-memory" in reply) == (429, True)
        assert fetch(store, "/v1/completions", body | {"skim": 0})[0] == 400
    wait_until(lambda: not metric(store, "headstart:reserved_bytes"))
    assert post(store, "/v1/completions", **body)["skim"]["skipped_tokens"]


def test_the_commands_take_documents(tiny, library, tmp_path):
    (tmp_path / "a.txt").write_text("First\r\nlines.", newline="")
    (tmp_path / "b.txt").write_text(TEXT, "utf-16")
    expected = library.chat(asking(QUESTION), documents=["First\nlines.", TEXT], **GREEDY)
    flags = "--document=a.txt", "--document=b.txt", "--max-tokens=4", "--temperature=0", *FLAGS
    note = f"{expected.skim.skipped_tokens:,} tokens were skipped"
    done = run("generate", tiny, QUESTION, "--chat", *flags, cwd=tmp_path)
    assert (done.stdout.decode(), note in done.stderr.decode()) == (expected.text + "\n", True)
    assert_fails(run("generate", tiny, QUESTION, *flags[:2], cwd=tmp_path), "add --skim 200")
    done = run("chat", tiny, *flags, cwd=tmp_path, input=f"{QUESTION}\n".encode() * 2)
    assert note in done.stderr.decode()
    assert done.stderr.count(b"Skimmed") == 2
    assert b"no longer fit" not in done.stderr
