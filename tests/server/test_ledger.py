"""The bounds on waiting outputs and on the memory of requests, through the real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest
from paths import SUPPORT
from serving import fetch, running_server, wait_until

from headstart.backends.groups import LayerGroups
from headstart.engine.request import Request
from headstart.server import estimates

MIB = 2**20
SLOW = {"max_tokens": 400, "ignore_eos": True, "logits_processors": ["slowly"]}
LOGITS = {"prompt": [5], "positions": [0] * 20_000}  # more than the sockets' buffers hold


@pytest.fixture(scope="module")
def bounded(tiny):
    flags = "--handler=lmi --max-batch=4 --max-queue=8 --kv-tokens=1024 --max-request-memory=8MiB"
    flags += " --plugin=user_code:slowly --plugin=user_code:failing"
    with running_server(
        tiny, *flags.split(), variables={"PYTHONPATH": SUPPORT}, expect_traceback=None
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_leaks(bounded):
    yield
    wait_until(lambda: reserved(bounded, "outputs") == reserved(bounded, "bytes") == 0)
    # The engine drops cancelled outputs a step later, and until then they count as running.
    busy = rb"(?m)^vllm:num_requests_(running|waiting)\S* [1-9]"
    wait_until(lambda: not re.search(busy, fetch(bounded, "/metrics")[1]))


def reserved(server, what):
    metrics = fetch(server, "/metrics")[1].decode()
    return float(re.search(rf"^headstart:reserved_{what} (\S+)", metrics, re.M)[1])


@contextmanager
def sent(server, path, body, missing_bytes=0):
    """A connection whose reply has not been read. The client leaves at the end of the block."""
    data = json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Content-Length": len(data) + missing_bytes}
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("POST", path, data, headers)
        yield connection


def assert_busy(connection, status, words):
    response = connection.getresponse()
    assert (response.status, response.headers["Retry-After"]) == (status, "1")
    assert words in response.read().decode()


def statuses_of_burst(server, path, bodies):
    with ExitStack() as stack, ThreadPoolExecutor(len(bodies)) as pool:
        connections = [stack.enter_context(sent(server, path, body)) for body in bodies]
        return sorted(pool.map(lambda each: each.getresponse().status, connections))


@pytest.mark.parametrize(("path", "refusal"), [("/v1/completions", 429), ("/invocations", 503)])
def test_only_one_request_of_a_burst_crosses_the_limit(bounded, path, refusal):
    body = SLOW | {"prompt": "An", "n": 128, "stream": True}
    assert statuses_of_burst(bounded, path, [body] * 12) == [200] + [refusal] * 11


def test_outputs_that_wait_for_pages_are_in_the_queue(bounded):
    """The cache holds one of these at a time, although the batch has room for four."""
    bodies = [SLOW | {"prompt": [first] * 600, "stream": True} for first in range(5, 25)]
    assert statuses_of_burst(bounded, "/v1/completions", bodies) == [200] * 9 + [429] * 11


def test_a_long_prompt_counts_only_the_pages_that_its_sliding_layers_keep():
    requests = [Request([5] * 100 * 64, None)]
    assert estimates.num_pages(requests, LayerGroups()) == 100
    sliding = LayerGroups(full=1, sliding=3, window_pages=2, step_pages=2)
    assert estimates.num_pages(requests, sliding) == (100 + 3 * 4) / 4


def test_a_burst_that_fits_the_batch_and_the_queue_is_accepted(bounded):
    bodies = [{"prompt": [first], "max_tokens": 2} for first in range(5, 17)]
    assert statuses_of_burst(bounded, "/v1/completions", bodies) == [200] * 12


def test_instances_and_continuations_count_as_outputs(bounded):
    kserve = f"/v1/models/{bounded.model}:predict"
    instances = {"instances": [{"inputs": "An", "parameters": SLOW}] * 12}
    with sent(bounded, kserve, instances):
        wait_until(lambda: reserved(bounded, "outputs") == 12)
        with sent(bounded, kserve, instances) as refused:
            assert_busy(refused, 503, "8 requests in its queue")
    wait_until(lambda: not reserved(bounded, "outputs"))
    with sent(bounded, "/v1/completions", SLOW | {"prompt": [5] * 600}):
        wait_until(lambda: reserved(bounded, "outputs") == 1)
        scored = {"prompt": [6] * 600, "continuations": [[token, 5] for token in range(20)]}
        with sent(bounded, "/v1/score", scored):
            wait_until(lambda: reserved(bounded, "outputs") == 21)


def test_outputs_leave_the_queue_when_they_end_although_nobody_reads_them(bounded):
    body = {"prompt": [5] * 100, "n": 128, "max_tokens": 1, "echo": True, "logprobs": 20}
    with sent(bounded, "/v1/completions", body | {"stream": True}) as unread:
        response = unread.getresponse()
        wait_until(lambda: not reserved(bounded, "outputs"))
        assert fetch(bounded, "/v1/completions", {"prompt": "An", "max_tokens": 1})[0] == 200
        assert response.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(("path", "refusal"), [("/v1/completions", 429), ("/invocations", 503)])
def test_bodies_that_are_arriving_share_the_memory(bounded, path, refusal):
    small = {"prompt": "An", "max_tokens": 1}
    large = small | {"user": "a" * 2 * MIB}
    with sent(bounded, path, large, missing_bytes=1):
        wait_until(lambda: reserved(bounded, "bytes") > 16 * MIB)
        with sent(bounded, path, large) as refused:
            assert_busy(refused, refusal, "--max-request-memory")
        assert fetch(bounded, path, small)[0] == 200
    wait_until(lambda: not reserved(bounded, "bytes"))
    assert fetch(bounded, path, large)[0] == 200  # over the limit, but alone


def test_a_reply_holds_its_memory_until_it_is_read_or_its_client_leaves(bounded):
    for is_read in (True, False):
        with sent(bounded, "/v1/logits", LOGITS) as unread:
            response = unread.getresponse()
            for path, body in (("/v1/logits", LOGITS), ("/tokenize", {"prompt": "a " * 9999})):
                with sent(bounded, path, body) as refused:
                    assert_busy(refused, 429, "--max-request-memory")
            assert not is_read or json.load(response)["shape"][0] == 20_000
        wait_until(lambda: not reserved(bounded, "bytes"))


def test_an_output_that_outgrows_its_estimate_is_counted_as_it_grows(bounded):
    body = {"prompt": [5], "max_tokens": 900, "logits_processors": ["slowly"], "ignore_eos": True}
    with sent(bounded, "/v1/completions", body | {"stream": True}) as connection:
        response = connection.getresponse()
        estimate = reserved(bounded, "bytes")
        wait_until(lambda: reserved(bounded, "bytes") > estimate)
        response.close()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": "An", "n": 3}, 200),
        ("/v1/completions", {"prompt": "An", "n": 3, "stream": True}, 200),
        ("/v1/completions", {"prompt": "An", "n": 3, "logits_processors": ["failing"]}, 500),
        ("/v1/completions", {"prompt": "An", "n": 3, "guided_regex": "("}, 400),
        ("/v1/completions", {"prompt": ["An"] * 9, "n": 128}, 400),
        ("/v1/completions", {"prompt": 1}, 400),
        ("/v1/completions", b" " * (8 * MIB + 1), 413),
        ("/v1/logits", {"prompt": "An"}, 200),
        ("/v1/prefill", {"prompt": "An"}, 200),
        ("/tokenize", {"prompt": "An"}, 200),
        ("/invocations", {"inputs": ["An", "A"]}, 200),
        ("/invocations", {"inputs": "An", "parameters": {"logits_processors": ["failing"]}}, 424),
        ("/absent", {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_way_of_ending_releases_the_reservation(bounded, path, body, status):
    assert fetch(bounded, path, body)[0] == status
