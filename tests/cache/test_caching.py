"""Reuse, tenants, prefilling in advance, timings and progress, as users meet them."""

import asyncio
import itertools
import json
import os
import pty
import subprocess
from contextlib import suppress

import checkpoints
import pytest
import requests
import toy_engine
from checkpoints import PROSE, random_tokens
from serving import HEADSTART, chat, complete, post, refusal, running_server, wait_until

from headstart import LLM, AsyncLLM, RequestError, SettingsError
from headstart.cache.hashes import Tenant
from headstart.server.preload import read_preloads

SYSTEM = {"role": "system", "content": PROSE[:500]}
QUESTION = {"role": "user", "content": "What is an object?"}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def preloaded(tiny, tmp_path_factory):
    """With DJL's routes too."""
    folder = tmp_path_factory.mktemp("preload")
    (folder / "document.txt").write_text(PROSE[1000:1400])
    bodies = [{"messages": [SYSTEM]}, {"prompt": PROSE[2000:2300], "cache_salt": "team"}]
    (folder / "more.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    files = "--preload", folder / "document.txt", "--preload", folder / "more.jsonl"
    with running_server(tiny, *files, "--handler", "lmi", "--kv-tokens", 2048) as running:
        yield running


def ask(server, path="/v1/completions", key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    response = requests.post(server.url + path, json=body, headers=headers)
    assert response.ok, response.text
    return response.json()


def test_a_chats_next_turn_reads_only_the_new_message(llm):
    words = {"allowed_token_ids": llm.tokenize("#$@", add_special_tokens=False), "max_tokens": 9}
    first = llm.chat([SYSTEM, QUESTION], cache_salt="turns", **words)
    messages = [SYSTEM, QUESTION, {"role": "assistant", "content": first.text}, QUESTION]
    before = llm.tokenize([SYSTEM, QUESTION])
    tokens = before + first.token_ids + llm.tokenize(messages)[len(before) + 10 :]
    warm, cold = (
        llm.generate(tokens, seed=1, logprobs=2, cache_salt=s, **words) for s in ("turns", "t")
    )
    assert (warm.cached_tokens, cold.cached_tokens) == (first.prompt_tokens + 8, 0)
    assert warm.logprobs == cold.logprobs


ROUTES = {
    "/v1/completions": {"max_tokens": 1, "n": 2},
    "/v1/logits": {},
    "/v1/score": {"continuations": ["a b c", "b"]},
    "/v1/prefill": {},
}


@pytest.mark.parametrize("path", ROUTES)
def test_tenants_never_share(server, path):
    body = ROUTES[path] | {"prompt": random_tokens(90, seed=len(path) + 100)}
    body["prompt"][0] = 2 + list(ROUTES).index(path)
    tenants = [("a", None), ("b", None), ("a", "x"), ("a", "y"), ("ax", None), (None, path)]
    for expected in (0, 89):
        replies = [ask(server, path, key, cache_salt=salt, **body) for key, salt in tenants]
        assert [*map(cached, replies)] == [expected] * len(tenants)


def test_credentials_of_any_kind_divide_the_cache(server):
    tenants = [{}, *({"Authorization": each} for each in ("Basic YQ==", "Basic Yg==", "a", "b"))]
    names = "X-Api-Key", "X-Forwarded-User", "Private-Token", "X-Amzn-Oidc-Identity", "Cookie"
    tenants += [{name: key} for name in names for key in "ab"]
    tenants += [{"Authorization": "Bearer EMPTY", "X-Api-Key": key} for key in "ab"]
    body = {"prompt": random_tokens(30, seed=65), "cache_salt": "credentials"}
    for expected in (0, 29):
        varying = dict.fromkeys(("User-Agent", "Idempotency-Key", "Sec-Fetch-User"), str(expected))
        tenants = [each | varying for each in tenants]
        replies = [requests.post(f"{server.url}/v1/prefill", json=body, headers=h) for h in tenants]
        assert [cached(reply.json()) for reply in replies] == [expected] * len(tenants)


@pytest.mark.parametrize("nested", [True, False])
def test_tenants_never_share_on_djls_route(preloaded, nested):
    text, body = PROSE[3000 + 200 * nested :][:200], {"parameters": {"max_new_tokens": 1}}
    (body["parameters"] if nested else body)["cache_salt"] = "x"
    ask(preloaded, "/invocations", "a", inputs=text, **body)
    asked = [("b", "x"), ("a", None), ("a", "x")]
    replies = [ask(preloaded, "/v1/prefill", key, prompt=text, cache_salt=s) for key, s in asked]
    assert [cached(reply) > 30 for reply in replies] == [False, False, True]


def test_a_salt_divides_the_cache_in_the_library(llm):
    prompt = random_tokens(50, seed=63)
    llm.logits(prompt, cache_salt="logits")
    llm.score(prompt, ["a"], cache_salt="score")
    hits = [llm.prefill(prompt, cache_salt=s).cached_tokens for s in ("logits", "score", "other")]
    assert hits == [49, 49, 0]


@pytest.mark.parametrize(
    "known",
    [
        [SYSTEM],
        [SYSTEM, QUESTION, {"role": "assistant", "content": "A thing."}],
        [SYSTEM, {"role": "user", "content": "Here is a document:\n"}],
    ],
)
def test_a_conversation_is_prefilled_up_to_where_its_user_types(server, known):
    salt = {"cache_salt": json.dumps(known)}
    ahead = ask(server, "/v1/prefill", messages=known, pin_seconds=1, **salt)
    whole = [*known, QUESTION]
    if known[-1]["role"] == "user":
        whole[-2:] = [QUESTION | {"content": known[-1]["content"] + QUESTION["content"]}]
    reply = ask(server, "/v1/chat/completions", messages=whole, max_tokens=1, **salt)
    assert (ahead["object"], cached(ahead), ahead["usage"]["completion_tokens"]) == (
        "prefill",
        0,
        0,
    )
    assert cached(reply) == ahead["usage"]["prompt_tokens"]


def test_a_llama_2_dialog_is_prefilled_before_it_has_a_user_turn(editable):
    checkpoints.save_llama_2_tokenizer(editable)
    (editable / "chat_template.jinja").unlink()
    system = SYSTEM | {"content": "a b " * 30}

    async def main():
        async with AsyncLLM(editable) as llm:
            return await llm.prefill([system]), await llm.chat([system, QUESTION], max_tokens=1)

    ahead, reply = asyncio.run(main())
    assert reply.cached_tokens == ahead.prompt_tokens > 60


def test_what_cannot_be_prefilled_or_pinned(server, preloaded, llm, tiny):
    for seconds in (-1, 1e9, "long"):
        assert (
            refusal(server, "/v1/prefill", prompt="a", pin_seconds=seconds)["param"]
            == "pin_seconds"
        )
    assert refusal(server, "/v1/prefill", prompt=[2] * 2000)["code"] == "context_length_exceeded"
    body = {"prompt": [2] * 1000, "pin_seconds": 60}
    response = requests.post(f"{preloaded.url}/v1/prefill", json=body)
    assert (response.status_code, "raise pin_tokens" in response.text) == (409, True)
    with pytest.raises(RequestError, match="max_tokens is not an option"):
        llm.prefill("a", max_tokens=3)
    with LLM(tiny, prefix_cache=False) as uncached, pytest.raises(RequestError, match="Turn that"):
        uncached.prefill("a")


def test_preloaded_prompts_stay_and_serve_every_key_with_their_salt(preloaded, llm):
    for seed in range(4):
        complete(preloaded, random_tokens(1000, seed), max_tokens=1)
    document, private = llm.tokenize(PROSE[1000:1400]), llm.tokenize(PROSE[2000:2300])

    def hits(prompt, key, salt=None):
        return cached(ask(preloaded, key=key, prompt=[*prompt, 5, 5], cache_salt=salt))

    assert [hits(document, key) for key in (None, "one", "two")] == [len(document)] * 3
    assert hits(document, "one", "team") < 5
    assert (hits(private, "three") < 5, hits(private, "three", "team")) == (True, len(private))
    reply = chat(preloaded, [SYSTEM, QUESTION], max_tokens=1)
    assert reply.usage.prompt_tokens_details.cached_tokens > len(llm.tokenize(SYSTEM["content"]))


def test_a_preload_serves_only_a_prompt_that_has_all_its_text(preloaded, llm):
    text = PROSE[1000:1400]
    document = llm.tokenize(text)
    for length in (
        1,
        63,
        64,
        65,
        len(llm.tokenize(text.rstrip())) - 1,
    ):  # each would confirm a guess
        assert cached(ask(preloaded, key=f"guess {length}", prompt=[*document[:length], 5, 5])) == 0
    (last,) = llm.tokenize(text[-1], add_special_tokens=False)
    split = [*llm.tokenize(text[:-1]), last, 5]
    assert cached(ask(preloaded, key="split", prompt=split)) >= len(document) - 3


def test_a_preloads_last_tokens_may_merge_with_what_follows():
    spellings = [b"a", b"\n", b"\n\n", b"b", b"\nb"]
    engine = toy_engine.new_engine(16, spell=spellings.__getitem__)
    for preload in ([0] * 9 + [1], [0] * 9 + [1] + [3] * 9):
        toy_engine.answer(engine, preload, 0, tenant=Tenant(None), background=True)
    tails = {(2, 0): 9, (4, 0): 9, (1, 0): 10, (3, 0): 9, (1, 3, 3, 3, 3, 0): 10, (): 8}
    for tail, expected in tails.items():
        request = toy_engine.answer(engine, [0] * 9 + [*tail], tenant=Tenant(str(tail)))
        assert request.num_cached_tokens == expected, tail
    assert toy_engine.answer(engine, [0] * 8 + [3], tenant=Tenant("guess")).num_cached_tokens == 0


def test_a_preload_that_gave_way_comes_back(tiny, tmp_path, llm):
    (tmp_path / "p.ndjson").write_text(json.dumps({"prompt": PROSE[:400]}))
    document, keys = llm.tokenize(PROSE[:400]), map(str, itertools.count())
    with running_server(tiny, "--preload", tmp_path / "p.ndjson", "--kv-tokens=1024") as server:
        for seed in range(2):
            complete(server, random_tokens(1010, seed), max_tokens=1)
            wait_until(
                lambda: cached(ask(server, key=next(keys), prompt=[*document, 5])) == len(document)
            )
    assert server.last_log.count("needed the room of a preloaded prompt") == 2


def test_each_key_can_claim_its_share_of_the_pins():
    engine = toy_engine.new_engine(16)  # 8 pages may be pinned

    def pin(key, pages, token):
        prompt = [token] * pages * toy_engine.PAGE
        toy_engine.answer(engine, prompt, 0, tenant=Tenant(key), background=True, pin_seconds=99)
        held = engine.kv_cache.pins._pins.values()
        return [(each.api_key, len(each.pages)) for each in held]

    pin(None, 2, 9)
    pin("a", 3, 0)
    assert pin("a", 3, 1) == [(None, 2), ("a", 3), ("a", 3)]
    with pytest.raises(RequestError, match="share equally"):
        pin("b", 4, 0)
    assert pin("b", 3, 0) == [(None, 2), ("a", 3), ("b", 3)]
    with pytest.raises(RequestError, match="share equally"):
        pin("a", 1, 2)


def test_json_under_another_name_is_not_taken_for_a_prompt(tmp_path):
    (tmp_path / "prompts.txt").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    with pytest.raises(SettingsError, match=r"holds JSON.*Name it \.jsonl"):
        read_preloads(tmp_path / "prompts.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no prompt"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "a"}\n"b"', "prompt 2 of"),
        (b'{"prompt": "a", "cache_slat": "x"}', "cache_slat is no field"),
        (b'[{"role": "boss"}]', "messages.0.role"),
        (b"caf\xe9", "not Unicode"),
    ],
)
def test_a_bad_preload_file(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        read_preloads(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "body", ['{"model": "m", "prompt": "a"}', '[{"name": "n", "role": "user"}]']
)
def test_a_body_in_a_text_file_is_refused(tmp_path, body):
    (path := tmp_path / "p.txt").write_text(f"{body}\n{body}")
    with pytest.raises(SettingsError, match="holds JSON"):
        read_preloads(path)
    path.write_text('{"title": "a"} is a document.')
    assert read_preloads(path)[0].body.prompt == path.read_text()


def test_timings_and_progress_in_the_library(llm):
    prompt, seen = random_tokens(1000, seed=64), []
    llm.prefill(prompt[:100], cache_salt="progress")
    *pieces, last = llm.stream(
        prompt, max_tokens=3, ignore_eos=True, on_progress=seen.append, cache_salt="progress"
    )
    assert {(now.prompt_tokens, now.cached_tokens) for now in seen} == {(1000, 100)}
    done = [now.done_tokens for now in seen]
    assert done == sorted(set(done))
    assert 100 < done[0] <= done[-1] < 1000
    assert [piece.timings for piece in pieces] == [None, None]
    assert (
        min(last.timings.queue, last.timings.cache, last.timings.prefill, last.timings.decode) > 0
    )


def test_timings_and_progress_over_http(server):
    phases = {"queue_ms", "cache_ms", "prefill_ms", "decode_ms"}
    asked = {"return_progress": True, "return_timings": True, "cache_salt": "progress"}
    *chunks, last = complete(server, [2] * 1000, max_tokens=2, stream=True, extra_body=asked)
    first = chunks[0].prompt_progress
    assert (chunks[0].choices, first["total"], first["cache"]) == ([], 1000, 0)
    assert 0 < first["processed"] < 1000
    assert (last.choices, last.timings.keys()) == ([], phases)
    for path, body in ROUTES.items():
        assert post(server, path, prompt="a", **body | asked)["timings"].keys() == phases
        assert "timings" not in post(server, path, prompt="a", **body)


def test_the_command_line_shows_a_bar(tiny):
    ours, theirs = pty.openpty()
    command = [*HEADSTART, "generate", tiny, PROSE[:1500], "--max-tokens", "1"]
    shown, variables = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=variables) as run:
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert (run.returncode, b"Prefilling the prompt" in shown) == (0, True)
