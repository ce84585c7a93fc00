"""Keys, hosts, origins, TLS and limits, through the real server and in both kinds of protocol."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPSConnection

import psutil
import pytest
import requests
import trustme
from checkpoints import PROSE
from deployments import torchserve, write_archive
from hypothesis import given
from hypothesis import strategies as st
from paths import SUPPORT
from serving import assert_fails, run, running_server, wait_until

from headstart import LLM, RequestError
from headstart.server.middleware.auth import AccessPolicy
from headstart.server.protocols.base import RefusedError
from headstart.server.protocols.json_body import MAX_DEPTH, check_json
from headstart.text.tokenizer import Tokenizer

KEYS = "first-secret", "second-secret", "filed-secret"
SITE = "https://app.example"
ROUTES = {"/v1/completions": {"prompt": "An", "max_tokens": 1}, "/invocations": {"inputs": "An"}}
HTTP = "HTTP/1.1\r\nHost: localhost\r\n"
POST = f"POST /v1/completions {HTTP}Authorization: Bearer {KEYS[0]}\r\n"
on_both = pytest.mark.parametrize("path", ROUTES)


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"# for the tests\n\n{KEYS[2]}\r\n")
    flags = "--handler=lmi --allowed-host=llm.example --max-body=2MB --read-timeout=1"
    flags += f" --allowed-origin={SITE},http://localhost:*,https://*.Wild.example:443"
    flags += " --max-batch=1 --max-queue=2 --plugin=user_code:slowly"
    variables = {"HEADSTART_API_KEY": ",".join(KEYS[:2]), "PYTHONPATH": SUPPORT}
    with running_server(
        tiny, *flags.split(), "--api-key-file", keys, variables=variables
    ) as server:
        yield server
    assert "secret" not in server.last_log and "confidential" not in server.last_log


def send(server, path, body=None, key=KEYS[0], method="POST", stream=False, **headers):
    data = json.dumps(body or ROUTES.get(path)) if not isinstance(body, bytes) else body
    headers |= {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )
    return requests.request(method, server.url + path, data=data, headers=headers, stream=stream)


def message_of(response):
    """In the shape of the path's own protocol."""
    body = response.json()
    if any(part in response.url for part in ("/v1/", "tokenize", "rerank", "infill")):
        return body["error"]["message"]
    assert body["code"] == response.status_code
    return body.get("error") or body["message"]


def test_every_route_but_health_and_the_playground_needs_a_key(guarded):
    listed = send(guarded, "/openapi.json", method="GET").json()["paths"]
    older = (
        "/invocations",
        "/predictions/x",
        "/predictions/x/1/v1/models",
        "/v2",
        "/v1/models/x:predict",
    )
    for path in {*listed, *older, "/openapi.json", "/absent", "/playground/..%2fmetrics"} - {
        "/health",
        "/live",
    }:
        for method, key in (("GET", None), ("POST", "wrong-secret"), ("POST", KEYS[0][:-1])):
            response = send(guarded, path, key=key, method=method)
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (
                401,
                "Bearer",
            ), path
    for path in ("/health", "/live", "/ping", "/v2/health/ready", "/", "/playground/main.js"):
        assert send(guarded, path, key=None, method="GET").status_code == 200


@on_both
def test_each_key_is_accepted_and_has_a_cache_of_its_own(guarded, path):
    assert [send(guarded, path, key=key).status_code for key in KEYS] == [200] * 3
    body = {"prompt": f"confidential {path} " * 9, "max_tokens": 1}
    replies = [send(guarded, "/v1/completions?key=secret", body, KEYS[i]).json() for i in (0, 1, 0)]
    first, other, again = (
        each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies
    )
    assert first == other < again


@on_both
@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"Host": "evil.example"}, "--allowed-host"),
        ({"Host": "127.0.0.1.evil.example:80"}, "--allowed-host"),
        ({"Host": "[::1"}, "--allowed-host"),
        ({"Origin": "https://evil.example"}, "--allowed-origin"),
        ({"Origin": "null"}, "--allowed-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "--allowed-origin"),
        ({"Host": "LLM.example:443", "Origin": "https://llm.example:443"}, None),
        ({"Host": "localhost:9", "Origin": SITE}, None),
        ({"Host": "[::1]:9"}, None),
        ({"Origin": "http://localhost:5173"}, None),
        ({"Origin": "https://a.b.wild.example"}, None),
        ({"Origin": "http://localhost:1.evil.example"}, "--allowed-origin"),
        ({"Origin": "https://evilwild.example"}, "--allowed-origin"),
        ({"Origin": "https://a.wild.example.evil.example"}, "--allowed-origin"),
    ],
)
def test_host_and_origin(guarded, path, headers, remedy):
    response = send(guarded, path, **headers)
    assert response.status_code == (403 if remedy else 200)
    assert not remedy or remedy in message_of(response)


def test_a_server_that_is_not_on_loopback_answers_to_any_name_unless_told_its_own():
    scope = {"type": "http", "path": "/v1/models", "headers": [(b"host", b"some.name")]}
    assert AccessPolicy([], [], [], on_loopback=False).check(scope, "") is None
    with pytest.raises(RefusedError):
        AccessPolicy([], ["other.name"], [], on_loopback=False).check(scope, "")


def test_cors_only_for_the_sites_that_are_named(guarded, server):
    def allowed(to, origin, method="OPTIONS"):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        response = send(to, "/v1/completions", key=None, method=method, Origin=origin, **asking)
        return response.status_code, response.headers.get("Access-Control-Allow-Origin")

    assert allowed(guarded, SITE) == (200, SITE)
    assert allowed(guarded, SITE, "POST") == (401, SITE)  # so that the page can read why
    for origin in ("http://localhost:3000", "https://a.wild.example"):
        assert allowed(guarded, origin) == (200, origin)
    assert allowed(guarded, "https://evil.example")[1] is None
    assert allowed(server, SITE) == (403, None)


def with_field(path, **fields):
    return ROUTES[path] | (fields if path != "/invocations" else {"parameters": fields})


def with_prompt(path, prompt):
    return {next(iter(ROUTES[path])): prompt}


@on_both
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: b" " * 2_000_001, "over 2000000 bytes"),
        (lambda path: b'{"a": ' + b"[" * 128 + b"]" * 128 + b"}", "over 128 levels"),
        (lambda path: with_prompt(path, [1] * 270_000), "over 262144 values"),
        (lambda path: with_prompt(path, ["a"] * 1025), "over 1024 answers"),
        (lambda path: with_prompt(path, PROSE * 20), "tokens, but the context holds 1024"),
        (lambda path: with_field(path, stop=["a"] * 65), "at most 64"),
        (lambda path: with_field(path, stop=["a" * 1025]), "at most 1024"),
        (lambda path: with_field(path, guided_json={"const": "a" * 270_000}), "limit is 262144"),
    ],
)
def test_each_limit_is_named(guarded, path, make, words):
    response = send(guarded, path, make(path))
    assert 400 <= response.status_code < 500
    assert words in message_of(response)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32-le"])
def test_json_is_limited_in_every_encoding_that_is_parsed(guarded, encoding):
    def answer(path, levels):
        # As bytes, an escaped quote seems to end its string, and the rest to lie in another.
        fields = '"prompt": "a"' if path == "/tokenize" else '"instances": []'
        body = f'{{"id": "\\"", {fields}, "a": {"[" * levels}{"]" * levels}}}'
        return send(guarded, path, body.encode(encoding))

    for path in ("/tokenize", f"/v1/models/{guarded.model}:predict"):
        assert answer(path, 127).ok
        assert "over 128 levels" in answer(path, 128).text


def test_json_is_limited_on_every_route_that_takes_it(guarded):
    listed = send(guarded, "/openapi.json", method="GET").json()["paths"]
    for path in (path for path, methods in listed.items() if "post" in methods):
        assert "over 128 levels" in message_of(send(guarded, path, b"[" * 129 + b"]" * 129)), path


def test_a_larger_body_limit_allows_more_values(tiny):
    with running_server(tiny, "--handler=lmi", "--max-body=16MiB") as server:
        for path in (*ROUTES, f"/v1/models/{server.model}:predict"):
            assert "over 524288 values" in send(server, path, [0] * 530_000).text
        unlabelled = requests.post(f"{server.url}/invocations", json.dumps([0] * 530_000))
        assert "over 524288 values" in unlabelled.text


@pytest.mark.parametrize("rest", [b"1\r\n{\r\nnot a chunk\r\n", b"not a chunk\r\n"])
@pytest.mark.parametrize("key", [KEYS[0], "wrong"])
def test_a_malformed_body_ends_its_connection_without_a_traceback(guarded, key, rest):
    head = f"POST /tokenize {HTTP}Authorization: Bearer {key}\r\nTransfer-Encoding: chunked\r\n\r\n"
    for pause in (0, 0.05):  # before and after the route has had its turn
        with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as connection:
            connection.sendall(head.encode())
            time.sleep(pause)
            connection.sendall(rest)
            assert connection.recv(99).split()[1] in (b"400", b"401")
    assert send(guarded, "/live", method="GET").ok and "Traceback" not in guarded.log()


@pytest.mark.parametrize("path", ["/health", "/ping", "/v2/health/live", "/", "/playground/a.js"])
def test_no_body_is_awaited_where_no_key_is_asked_for(guarded, path):
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as connection:
        connection.sendall(f"POST {path} {HTTP}Content-Length: 999999\r\n\r\n".encode())
        assert int(connection.recv(4096).split()[1]) in (200, 404, 405)


def test_a_body_of_unannounced_length_is_cut_off_too(guarded):
    headers = {"Authorization": f"Bearer {KEYS[0]}"}
    response = requests.post(
        guarded.url + "/tokenize", data=iter([b" " * 10**6] * 3), headers=headers
    )
    assert response.status_code == 413


@given(
    st.recursive(
        st.text('"\\[]{},a', max_size=5) | st.none(),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.text('"\\[', max_size=3), inner, max_size=3)
        ),
    )
)
def test_the_depth_of_json_is_found_without_parsing_it(value):
    def depth(each):
        items = each.values() if isinstance(each, dict) else each
        return 1 + max(map(depth, items), default=0) if isinstance(each, dict | list) else 0

    spare = MAX_DEPTH - depth(value)
    fitting = "[" * spare + json.dumps(value) + "]" * spare
    check_json(fitting, max_body=1)
    with pytest.raises(RequestError, match="nested"):
        check_json(f"[{fitting}]", max_body=1)


def test_only_the_start_of_a_huge_prompt_is_tokenized(llm, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, text, **k: lengths.append(len(text)) or encode(self, text, **k),
    )
    huge = PROSE * 200
    for read in (
        llm.generate,
        llm.logits,
        llm.prefill,
        lambda text: llm.score("An", [text]),
        lambda text: llm.chat([{"role": "user", "content": text}]),
    ):
        with pytest.raises(RequestError, match=r"has over \d+ tokens, but the context holds 1024"):
            read(huge)
    assert max(lengths) < len(huge) / 20


def test_only_the_end_of_a_truncated_prompt_is_tokenized(llm, guarded):
    huge, options = PROSE * 20, {"max_tokens": 3, "temperature": 0}
    expected = llm.generate(llm.tokenize(huge)[-900:], **options)
    assert llm.generate(huge, truncate_prompt_tokens=900, **options) == expected
    body = {"inputs": huge, "parameters": {"truncate": 900, "max_new_tokens": 3}}
    assert send(guarded, "/invocations", body).json()["generated_text"] == expected.text


def test_kserves_instances_count_together(guarded):
    body = {"instances": [{"inputs": ["a"] * 600}] * 2}
    response = send(guarded, f"/v1/models/{guarded.model}:predict", body)
    assert "over 1024 answers" in response.text


def test_log_probabilities_are_counted_over_the_whole_request(guarded, server):
    """Each token has its own, and those of its alternatives."""
    body = {"prompt": [[5] * 900] * 2, "n": 128, "echo": True, "logprobs": 20, "stream": True}
    body["cache_salt"] = "own"  # other tests count what the shared server has cached
    with send(guarded, "/v1/completions", body, stream=True) as response:
        assert response.status_code == 400 and "over 4194304 log-prob" in message_of(response)
    with send(server, "/v1/completions", body | {"logprobs": 10}, stream=True) as response:
        assert response.status_code == 200

    half = {"inputs": ["a"] * 128, "parameters": {"max_new_tokens": 900, "top_n_tokens": 20}}
    for path, body in (
        ("/invocations", half | {"inputs": ["a"] * 256}),
        (f"/v1/models/{guarded.model}:predict", {"instances": [half] * 2}),
    ):
        assert "over 4194304 log-prob" in send(guarded, path, body).text


def test_overload_gets_each_protocols_status_and_when_to_try_again(guarded):
    slow = {
        "prompt": "An",
        "max_tokens": 900,
        "ignore_eos": True,
        "logits_processors": ["slowly"],
        "stream": True,
    }
    streams = [send(guarded, "/v1/completions", slow, stream=True) for _ in range(2)]
    past_its_share = send(guarded, "/v1/completions")
    streams.append(send(guarded, "/v1/completions", slow, KEYS[1], stream=True))
    refused = [send(guarded, path, key=KEYS[2]) for path in ROUTES]
    assert [stream.status_code for stream in streams] == [200] * 3
    assert past_its_share.status_code == 429 and "has its share" in message_of(past_its_share)
    for stream in streams:
        stream.close()
    assert [(each.status_code, each.headers["Retry-After"]) for each in refused] == [
        (429, "1"),
        (503, "1"),
    ]
    assert all("2 requests in its queue" in message_of(each) for each in refused)


def test_an_idle_connection_outlasts_the_read_timeout_but_its_next_headers_do_not(guarded):
    with closing(HTTPConnection("127.0.0.1", guarded.port, timeout=30)) as connection:
        for pause in (1.5, 0):
            connection.request("GET", "/live")
            assert connection.getresponse().read() is not None
            time.sleep(pause)
        connection.sock.sendall(b"GET /li")
        assert connection.sock.recv(1) == b""


def test_past_the_limit_idle_connections_give_way_and_busy_ones_do_not(tiny):
    def connect(server, text=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
        connection.sendall(text)
        return connection

    unfinished = f"POST /tokenize {HTTP}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode()
    with (
        running_server(tiny, "--max-connections=2", "--keep-alive=1") as server,
        ExitStack() as stack,
    ):
        assert (
            connect(server, f"GET /live {HTTP}\r\n".encode())
            .makefile("rb")
            .read()
            .startswith(b"HTTP/1.1 200")
        )
        idle = [connect(server), connect(server)]
        busy = [connect(server, unfinished), connect(server, unfinished)]
        assert [each.recv(1) for each in idle] == [b"", b""]
        assert all(each.recv(99).startswith(b"HTTP/1.1 100") for each in busy)
        refusal = connect(server, unfinished + b" " * 10**7).makefile("rb").read()
        assert refusal.startswith(b"HTTP/1.1 503") and b"--max-connections" in refusal


def test_clients_that_send_too_slowly_or_too_much_are_let_go(guarded):
    start = POST.encode()

    def answer_to(*parts):
        with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as connection:
            for part in parts:
                connection.sendall(part)
                time.sleep(0.05)
            return connection.makefile("rb").read()

    cases = [], [start], [start + b"Content-Length: 9\r\n\r\n{"], [start + b"A: ", b"a" * 70_000]
    cases += ([start + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nA: ", b"a" * 70_000],)
    with ThreadPoolExecutor(5) as pool:
        silent, unfinished, slow_body, long_header, trailer = pool.map(
            lambda each: answer_to(*each), cases
        )
    assert silent == unfinished == b""
    assert slow_body.startswith(b"HTTP/1.1 408") and b"--read-timeout" in slow_body
    assert b"headers are over 65536 bytes" in long_header and b"headers are over" in trailer


ONCE = f"Connection: close\r\nContent-Length: {10**7}\r\n\r\n"  # as urllib sends every request


@pytest.mark.parametrize(
    ("start", "status", "words"),
    [
        (POST + "A: ", 400, b"headers are over"),
        ("Not HTTP\r\n\r\n", 400, b"not valid HTTP"),
        (
            POST + "Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n?\r\n",
            400,
            b"not valid HTTP",
        ),
        (POST + ONCE, 413, b"--max-body"),
        (f"POST /v1/completions {HTTP}{ONCE}", 401, b"key"),
    ],
    ids=["long header", "not HTTP", "bad chunk", "large body", "no key"],
)
def test_a_client_that_is_still_sending_gets_the_refusal(guarded, start, status, words):
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as connection:
        connection.sendall(start.encode() + b"a" * 10**7)
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 %d" % status) and words in reply


@on_both
@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_http_2_is_passed_over_and_the_body_is_read(guarded, path, is_chunked):
    """Java's HttpClient makes one with every request."""
    body = json.dumps(ROUTES[path]).encode()
    framing = f"Content-Length: {len(body)}"
    if is_chunked:
        framing, body = "Transfer-Encoding: chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    head = (
        f"POST {path} {HTTP}Authorization: Bearer {KEYS[0]}\r\n{framing}\r\n"
        "Content-Type: application/json\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
        "Connection: Upgrade, HTTP2-Settings"
    ).encode()
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as connection:
        connection.sendall(head + b"\r\n\r\n" + body + head + b", close\r\n\r\n")
        first = connection.recv(2**16)
        connection.sendall(body)
        assert (first + connection.makefile("rb").read()).count(b"HTTP/1.1 200 OK") == 2


def test_a_client_that_offered_http_2_is_still_seen_to_leave(guarded):
    """h11 stops reading after such a request, until it knows whether the offer is taken."""
    slow = {"prompt": "An", "max_tokens": 900, "ignore_eos": True, "logits_processors": ["slowly"]}
    offer = {"Upgrade": "h2c", "Connection": "Upgrade", "X-Request-Id": "offered"}
    with send(guarded, "/v1/completions", slow | {"stream": True}, stream=True, **offer) as reply:
        next(reply.iter_lines())
    wait_until(lambda: "id=offered" in guarded.log())
    assert "outcome=abort" in guarded.log().partition("id=offered")[2].partition("\n")[0]


def test_a_client_that_stops_reading_is_let_go(guarded):
    body = json.dumps({"prompt": [5], "positions": [0] * 1000})
    request = (
        f"POST /v1/logits {HTTP}Authorization: Bearer {KEYS[0]}\r\nX-Request-Id: unread\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", guarded.port))
        connection.sendall(request.encode() * 8)
        server, client = psutil.Process(guarded.process.pid), connection.getsockname()
        is_open = client, psutil.CONN_ESTABLISHED
        wait_until(lambda: "id=unread" in guarded.log())  # so it has been accepted
        wait_until(lambda: is_open not in [(c.raddr, c.status) for c in server.net_connections()])
    assert "status=200" in guarded.log().partition("id=unread")[2].partition("\n")[0]


def test_tls_and_keys_on_torchserves_three_listeners(tiny, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "tls.pem"
    )
    write_archive(tmp_path / "model_store" / "m", f"handler: {{model_path: {tiny}, max_length: 3}}")
    flags = "--models=m", "--tls-cert=tls.pem", f"--api-key={KEYS[0]}", "--enable-model-api"
    with torchserve(tmp_path, *flags, "--grace=600", "--read-timeout=1") as server:
        management = json.loads((tmp_path / "key_file.json").read_text())["management"]["key"]

        def status(api, path, key, as_bearer=True):
            headers = {"Authorization": f"Bearer {key}"} if as_bearer else {"x-api-key": key}
            return requests.get(
                server.apis[api] + path, data="An", headers=headers, verify=tmp_path / "ca.pem"
            ).status_code

        assert server.url.startswith("https://")
        assert [status("Inference", "/predictions/m", key) for key in (KEYS[0], management)] == [
            200,
            401,
        ]
        assert status("Inference", "/predictions/m", KEYS[0], as_bearer=False) == 200
        assert [status("Metrics", "/metrics", key) for key in (KEYS[0], management)] == [200, 401]
        assert [status("Management", "/models", key) for key in (KEYS[0], management)] == [400, 200]

        # Pooled connections never answer TLS's goodbye, whether that came earlier or comes now.
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        expired, idle = (HTTPSConnection("127.0.0.1", server.port, context=context) for _ in "ab")
        with closing(expired), closing(idle):
            expired.connect()
            assert expired.sock.recv(1) == b""
            idle.request("GET", "/live")
            idle.getresponse().read()
            server.process.terminate()
            assert server.process.wait(20) == 0  # asyncio would give up on them after 30 s


def test_a_bad_certificate_is_reported_before_the_model_loads():
    assert_fails(
        run("serve", "absent", "--port=0", "--tls-cert", __file__), "Cannot use --tls-cert"
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}"
        "{% endmacro %}{{ f(60) }}",
        "{% set s = namespace(x='ab') %}{% for a in range(60) %}"
        "{% set s.x = s.x ~ s.x %}{% endfor %}",
        "{% set s = namespace(x=[1]) %}{% for a in range(60) %}"
        "{% set s.x = s.x + s.x %}{% endfor %}",
        "{% set x = 'a' * 9999999 %}{% for a in range(99999) %}{{ x }}{% endfor %}",
        "{{ 'a' * 10**12 }}",
        "{{ ['a' * 9999999] * 99999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**12) }}",
        "{{ 'a'.ljust(10**12) }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:{}}'.format('a', 10**12) }}",
        "{{ ('a' * 9999999) | replace('a', 'b' * 9999999) }}",
        "{{ range(99999) | join('a' * 9999999) }}",
        "{{ ('\\n' * 9999999) | indent(99999, blank=true) }}",
    ],
)
def test_a_chat_template_is_bounded_in_time_and_size(editable, template, monkeypatch):
    monkeypatch.setattr("headstart.text.sandbox.MAX_SECONDS", 0.3)
    (editable / "chat_template.jinja").write_text(template)
    with (
        LLM(editable) as llm,
        pytest.raises(RequestError, match=r"it (ran for|would make) more than"),
    ):
        llm.chat([{"role": "user", "content": "a"}])
