"""Clients that leave and engines that fail, on a real listener with the engine held in view."""

import http.client
import json
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
import uvicorn
from serving import wait_until

from headstart.backends.cpu.backend import CpuBackend
from headstart.checkpoint.base import Source
from headstart.client.engine_thread import EngineThread
from headstart.deployment.base import Behaviour, Deployment
from headstart.server.app import models_app
from headstart.server.config import HttpConfig
from headstart.server.listener import listen, url_of
from headstart.server.plugins import Plugins
from headstart.server.registry import Registry
from headstart.server.served_model import ServedModel
from headstart.settings import Settings


@pytest.fixture
def served(tiny):
    behaviour = Behaviour(handler="llama", reason="", max_new_tokens=999)
    deployment = Deployment(name="tiny", source=Source(str(tiny)), behaviour=behaviour)
    registry = Registry()
    registry.add(ServedModel(deployment, Settings(kv_tokens=1024), Plugins()))
    client, app = (
        registry.find("tiny").client,
        models_app(registry, HttpConfig(), on_loopback=True),
    )
    with closing(client), listen("127.0.0.1", 0) as listener:
        config = uvicorn.Config(app, log_config=None, http="h11", ws="none", lifespan="off")
        server = uvicorn.Server(config)
        view = SimpleNamespace(
            engine=client.dispatcher._engine, url=url_of(listener), address=listener.getsockname()
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield view
        server.should_exit = True
        thread.join()


def test_connections_send_each_token_at_once():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def send(served, path, **body):
    connection = http.client.HTTPConnection(*served.address)
    body = json.dumps({"max_tokens": 999, "ignore_eos": True} | body)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    return connection


@pytest.mark.parametrize(
    ("path", "phase", "fields"),
    [
        *(
            ("/v1/completions", phase, {"stream": stream})
            for phase in ("queued", "reading", "decoding")
            for stream in (True, False)
        ),
        ("/v1/completions", "reading", {"n": 2}),
        ("/v1/completions", "decoding", {"guided_regex": "[ab]{999}", "stream": True}),
        ("/predictions/tiny", "reading", {"guided_regex": "[ab]{999}"}),
        ("/predictions/tiny", "decoding", {"guided_regex": "[ab]{999}"}),
        ("/v1/logits", "reading", {}),
        ("/v1/score", "reading", {"continuations": [[1], [2]]}),
    ],
)
def test_a_client_that_leaves_is_dropped_within_a_step(served, monkeypatch, path, phase, fields):
    scheduler, steps, cancels = served.engine.scheduler, [], []
    permits, step, cancel = threading.Semaphore(0), CpuBackend.step, EngineThread.cancel

    def gated_step(backend, batch):
        steps.append(batch)
        assert permits.acquire(timeout=30)
        step(backend, batch)

    def take_step():
        count = len(steps)
        permits.release()
        wait_until(lambda: len(steps) > count)

    monkeypatch.setattr(CpuBackend, "step", gated_step)
    monkeypatch.setattr(EngineThread, "cancel", lambda *a: (cancel(*a), cancels.append(a)))

    # The second of two such prompts finds no room in the pool, and waits.
    prompt = {"queued": [[5] * 900, [6] * 900], "reading": [5] * 900, "decoding": [5]}[phase]
    if path.startswith("/predictions"):
        prompt = "~" * len(prompt)
    connection = send(served, path, prompt=prompt, **fields)
    wait_until(lambda: steps)
    if phase == "decoding":
        take_step()
    assert len(scheduler.waiting) == (phase == "queued")

    connection.close()
    wait_until(lambda: cancels)
    begun = len(steps)
    permits.release(9999)
    wait_until(lambda: not scheduler.running and not scheduler.waiting)
    wait_until(
        lambda: served.engine.kv_cache.pool.available == served.engine.kv_cache.pool.num_pages
    )
    assert len(steps) == begun


def test_a_failure_in_mid_stream_is_an_error_and_health_says_so(served, monkeypatch):
    step = CpuBackend.step

    def failing_step(backend, batch):
        assert batch.seq_lens[0] < 5
        step(backend, batch)

    monkeypatch.setattr(CpuBackend, "step", failing_step)
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        chunks = client.completions.create(model="tiny", prompt=[5], temperature=0, stream=True)
        next(chunks)
        with pytest.raises(openai.APIError, match="engine failed"):
            list(chunks)
        for stream in (False, True):
            with pytest.raises(openai.InternalServerError, match="engine failed"):
                client.completions.create(model="tiny", prompt="a", stream=stream)
    connection = http.client.HTTPConnection(*served.address)
    connection.request("GET", "/health")
    assert connection.getresponse().status == 503


def test_a_reader_that_stalls_delays_only_itself(served):
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(served.address)
        # Several megabytes of reply, which is more than the sockets' buffers hold.
        fields = {"prompt": [5], "n": 20, "max_tokens": 400, "logprobs": 20, "ignore_eos": True}
        connection = http.client.HTTPConnection(*served.address)
        connection.sock, body = stalled, json.dumps(fields | {"stream": True})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        scheduler = served.engine.scheduler
        wait_until(lambda: scheduler.running)
        assert send(served, "/v1/completions", prompt=[6], max_tokens=5).getresponse().status == 200
        wait_until(lambda: not scheduler.running and not scheduler.waiting)
        assert connection.getresponse().read().count(b'"finish_reason":"length"') == 20
