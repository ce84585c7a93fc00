"""Probes, stopping, metrics and the log, through the real server."""

import json
import re
import signal
import socket
import subprocess
from collections import Counter

import openai
import pytest
import requests
from checkpoints import random_tokens
from paths import SUPPORT
from prometheus_client.parser import text_string_to_metric_families
from serving import HEADSTART, complete, running_server, serving_with, wait_until

from headstart.errors import ModelError
from headstart.server.protocols.errors import public_message

PLUGINS = {"PYTHONPATH": SUPPORT}
SLOW = {"ignore_eos": True, "logits_processors": ["slowly"]}
# What vLLM's Grafana dashboards query, and the targets that their overview offers.
DASHBOARD = """
    e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
    time_to_first_token_seconds_bucket num_requests_running num_requests_waiting
    kv_cache_usage_perc request_prompt_tokens_bucket request_generation_tokens_bucket
    request_success_total request_queue_time_seconds_sum request_prefill_time_seconds_sum
    request_decode_time_seconds_sum request_max_num_generation_tokens_sum num_preemptions_total
    prefix_cache_hits_total prefix_cache_queries_total prompt_tokens_by_source_total
    num_requests_waiting_by_reason spec_decode_num_drafts_total spec_decode_num_draft_tokens_total
    spec_decode_num_accepted_tokens_total
"""
TARGETS = {
    "time_to_first_token": "0.1 0.25 0.5 0.75 1.0 2.5 5.0 10.0",
    "request_time_per_output_token": "0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.5",
}


def test_alive_but_not_ready_while_it_loads(tiny, tmp_path):
    waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nplugin = print"
    (tmp_path / "waiting.py").write_text(waiting)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def get(path):
        try:
            return requests.get(f"http://127.0.0.1:{port}{path}", data=b"x" * 200_000, timeout=20)
        except requests.ConnectionError:
            return None

    command = [*HEADSTART, "serve", tiny, f"--port={port}", "--plugin=waiting:plugin"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: get("/live"))
            for path in ("/health", "/ping", "/v1/models"):
                assert (get(path).status_code, get(path).headers["Retry-After"]) == (503, "1")
            assert "still loading" in get("/v1/models").json()["error"]["message"]
            (tmp_path / "go").touch()
            wait_until(lambda: get("/health"))
            assert get("/live") and get("/v1/models")
        finally:
            process.terminate()
    assert process.returncode == 0


def test_sigterm_lets_requests_finish_within_the_grace_and_tells_the_rest(tiny):
    with running_server(
        tiny, "--plugin=user_code:slowly", "--grace=3", variables=PLUGINS
    ) as server:
        short, long = (
            complete(server, max_tokens=n, stream=True, extra_body=SLOW) for n in (20, 1000)
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="is stopping"):
            list(long)
        assert server.process.wait(30) == 0


def test_when_the_engine_fails_requests_get_errors_and_the_process_exits(tiny):
    flags = "--attention=user_code:broken", "--keep=40"
    with running_server(tiny, *flags, variables=PLUGINS, expect_traceback=True) as server:
        with pytest.raises(openai.InternalServerError, match="engine failed") as caught:
            complete(server, random_tokens(60))
        assert "/" not in caught.value.body["message"]
        assert server.process.wait(30) == 1


def test_a_step_that_hangs_does_not_hold_up_the_exit(tiny):
    flags, body = ("--plugin=user_code:hanging", "--grace=0.1"), {"logits_processors": ["hanging"]}
    command = serving_with("headstart.server.shutdown._CLOSE_TIMEOUT", 0.1)
    with running_server(tiny, *flags, variables=PLUGINS, command=command) as server:
        in_the_step = complete(server, stream=True, extra_body=body)
        wait_until(lambda: "hanging\n" in server.log())
        behind_it = complete(server, stream=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
        for stream in (in_the_step, behind_it):
            with pytest.raises(openai.APIError, match="is stopping"):
                list(stream)


def test_a_step_that_hangs_fails_the_engine(tiny):
    flag = "--plugin=user_code:hanging"
    command = serving_with("headstart.client.engine_thread._MAX_STEP_SECONDS", 1)
    with running_server(tiny, flag, variables=PLUGINS, command=command) as server:
        with pytest.raises(openai.InternalServerError, match="stuck in one step"):
            complete(server, extra_body={"logits_processors": ["hanging"]}, timeout=30)
        assert server.process.wait(30) == 1
    assert "in hanging" in server.last_log


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    flags = (
        "--log-format=json",
        "--kv-tokens=1024",
        "--plugin=user_code:slowly",
        "--plugin=user_code:failing",
        "--cache-dir",
        tmp_path_factory.mktemp("disk"),
    )
    with running_server(tiny, *flags, variables=PLUGINS, expect_traceback=None) as server:
        server.first_scrape = scrape(server)
        yield server


def scrape(server):
    """By name, followed by the values of any labels but those that select an engine."""
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    found = {}
    for name, labels, value, *_ in (sample for family in families for sample in family.samples):
        if name.startswith("vllm:"):
            assert (labels["model_name"], labels["engine"]) == (server.model, "0")
        rest = sorted(labels.keys() - {"model_name", "model_version", "engine"})
        found[" ".join([name, *map(labels.get, rest)])] = value
    return found


def test_vllms_dashboards_find_their_series_before_any_request(watched):
    found = watched.first_scrape
    assert {f"vllm:{name}" for name in DASHBOARD.split()} <= {name.split()[0] for name in found}
    for name, targets in TARGETS.items():
        assert all(found[f"vllm:{name}_seconds_bucket {each}"] == 0 for each in targets.split())
    assert found["vllm:request_success_total error"] == 0
    assert found["http_requests_total /v1/chat/completions POST 5xx"] == 0


def test_the_metrics_agree_with_the_replies(watched):
    # The third pushes the first out of memory, and the last repeats itself, which makes drafts.
    prompts = [random_tokens(600, seed) for seed in (1, 1, 2, 1)] + [[5, 6, 7] * 9]
    usages = []
    for prompt in prompts:
        options = {"ignore_eos": True, "allowed_token_ids": [5]}
        usages.append(complete(watched, prompt, max_tokens=20, extra_body=options).usage)
        wait_until(lambda: scrape(watched)["headstart:disk_cache_bytes"] > 300_000)
    found = scrape(watched)
    cached = sum(each.prompt_tokens_details.cached_tokens for each in usages)
    in_memory, on_disk = (
        found[f"headstart:{tier}_cache_hit_tokens_total"] for tier in ("memory", "disk")
    )
    assert found["vllm:prefix_cache_hits_total"] == in_memory + on_disk == cached
    assert found["vllm:prompt_tokens_by_source_total local_cache_hit"] == cached
    computed = found["vllm:prompt_tokens_by_source_total local_compute"]
    assert computed + cached == sum(map(len, prompts))
    assert in_memory >= 599 and on_disk > 0
    assert found["vllm:prompt_tokens_total"] == sum(map(len, prompts))
    assert found["vllm:generation_tokens_total"] == 100
    assert found["vllm:inter_token_latency_seconds_count"] == 95
    assert (
        found["vllm:request_success_total length"]
        == found["vllm:time_to_first_token_seconds_count"]
        == 5
    )
    assert (
        found["vllm:spec_decode_num_draft_tokens_total"]
        >= found["vllm:spec_decode_num_accepted_tokens_total"]
        > 0
    )

    with complete(watched, max_tokens=900, stream=True, extra_body=SLOW) as stream:
        next(stream)
        found = scrape(watched)
        assert (found["vllm:num_requests_running"], found["vllm:kv_cache_usage_perc"]) == (
            1,
            1 / 16,
        )
    wait_until(lambda: scrape(watched).get("vllm:request_success_total abort") == 1)
    wait_until(lambda: scrape(watched)["headstart:kv_pages_held"] == 0)


def test_http_requests_count_by_route_and_class_of_status(watched):
    def counts():
        found = scrape(watched).items()
        name = "http_requests_total "
        return Counter({key.removeprefix(name): value for key, value in found if name in key})

    before = counts()
    for path in ("/health", "/v1/models", "/v1/models/a", "/v1/models/b", "/absent"):
        requests.get(watched.url + path)
    with pytest.raises(openai.InternalServerError):
        complete(watched, extra_body={"logits_processors": ["failing"]})
    assert counts() - before == {
        "/v1/models GET 2xx": 1,
        "/v1/models/{name:path} GET 4xx": 2,
        "none GET 4xx": 1,
        "/v1/completions POST 5xx": 1,
    }
    assert scrape(watched)["http_request_duration_seconds_sum /v1/models GET"] > 0


def test_one_line_of_json_for_each_request(watched):
    body, headers = (
        {"prompt": "confidential", "max_tokens": 3, "ignore_eos": True},
        {"X-Request-Id": "mine-1"},
    )
    reply = requests.post(f"{watched.url}/v1/completions", json=body, headers=headers)
    refused = requests.get(f"{watched.url}/a%0Ab", headers={"X-Request-Id": 'a"b'})
    assert reply.headers["X-Request-Id"] == "mine-1"
    wait_until(lambda: refused.headers["X-Request-Id"] in watched.log())
    lines = [json.loads(line) for line in watched.log().splitlines()]
    (line,) = (each for each in lines if each.get("id") == "mine-1")
    assert (line["status"], line["outcome"], line["completion_tokens"]) == (200, "length", 3)
    assert line["prompt_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert 0 < line["prefill_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert (lines[-1]["path"], lines[-1]["status"]) == ("/a%0Ab", 404)
    assert "confidential" not in watched.log()


def test_one_line_of_text_for_each_request(server):
    number = requests.post(f"{server.url}/v1/logits", json={"prompt": "a"}).headers["X-Request-Id"]
    wait_until(
        lambda: re.search(
            rf"^id={number} .* path=/v1/logits status=200 .* queue_ms=", server.log(), re.M
        )
    )


def test_folders_stay_out_of_replies():
    error = ModelError(
        "Cannot read /srv/models/c.json or '/tmp/x/y.mar' from https://a.example/b/c."
    )
    assert public_message(error) == "Cannot read c.json or 'y.mar' from https://a.example/b/c."
