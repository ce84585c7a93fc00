"""What compiling a constraint may cost, and who may have to wait for it."""

import asyncio
import http.client
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pydantic
import pytest
from serving import children, complete, fetch, running_server, serving_with, wait_until

from headstart import LLM, AsyncLLM, EngineError, RequestError
from headstart.constraints import compiler, worker_pool
from headstart.processing import threads


def endless(index=0):
    """A grammar that keeps llguidance busy for far longer than any limit."""
    return f'start: {"x " * 50_000}\nx: "{index}" |'


@pytest.fixture
def jobs(monkeypatch):
    """The process of each job that a worker is given."""
    processes, check = [], worker_pool.Worker.check

    def recording(worker, *arguments):
        processes.append(worker._process)
        return check(worker, *arguments)

    monkeypatch.setattr(worker_pool.Worker, "check", recording)
    return processes


@pytest.mark.parametrize(
    ("limit", "value", "constraint", "named"),
    [
        ("MAX_SECONDS", 0.2, {"grammar": endless()}, "0.2 s of processor time"),
        ("MAX_BYTES", 64 << 20, {"regex": r"\w" * 130_000}, "64 MiB of memory"),
    ],
    ids=["time", "memory"],
)
def test_a_constraint_over_a_limit_is_refused_and_not_tried_again(
    tiny, monkeypatch, jobs, limit, value, constraint, named
):
    monkeypatch.setattr(worker_pool, limit, value)
    with LLM(tiny) as llm:
        for _ in range(2):
            with pytest.raises(RequestError, match=f"the limit of {named}. Use fewer") as refusal:
                llm.generate("a", **constraint)
            assert refusal.value.param in constraint
        assert len(jobs) == 1
        assert llm.generate("a", choices=["b"]).text == "b"
    assert all(process.poll() is not None for process in jobs)


def test_slow_grammars_hold_up_no_other_request_and_stop_when_cancelled(tiny, monkeypatch, jobs):
    monkeypatch.setattr(compiler, "_MAX_WORKERS", 2)

    async def main():
        async with AsyncLLM(tiny) as llm:
            await llm.generate("a", choices=["cached"])
            slow = [asyncio.create_task(llm.generate("a", grammar=endless(i))) for i in range(40)]
            await asyncio.to_thread(wait_until, lambda: len(jobs) == 3)
            assert (await llm.generate("a", max_tokens=1)).token_ids
            assert (await llm.generate("a", choices=["cached"])).text == "cached"
            assert not any(task.done() for task in slow)
            for task in slow:
                task.cancel()
            assert (await llm.generate("a", choices=["new"])).text == "new"
            await asyncio.to_thread(wait_until, lambda: all(job.poll() for job in jobs[1:3]))

    asyncio.run(main())
    assert {job.returncode for job in jobs} == {-signal.SIGKILL}
    assert len(jobs) < 10


def test_requests_share_a_compilation_that_outlives_the_first_of_them(tiny, monkeypatch, jobs):
    monkeypatch.setattr(threads, "MAX_WAITING", 2)  # which refuses nobody in the library

    async def main():
        async with AsyncLLM(tiny) as llm:
            first, *others = (asyncio.create_task(llm.generate("a", regex="b")) for _ in range(9))
            await asyncio.to_thread(wait_until, lambda: jobs)
            first.cancel()
            return [output.text for output in await asyncio.gather(*others)]

    assert asyncio.run(main()) == ["b"] * 8
    assert len(jobs) == 1


def test_a_server_refuses_too_many_waiting_and_stops_for_clients_that_leave(tiny):
    command = serving_with("headstart.processing.threads.MAX_WAITING", 2)
    with running_server(tiny, command=command) as server:
        with ExitStack() as clients:
            for index in range(2):
                connection = http.client.HTTPConnection("127.0.0.1", server.port)
                body = json.dumps({"prompt": "a", "guided_grammar": endless(index)})
                clients.enter_context(closing(connection)).request(
                    "POST", "/v1/completions", body, {"Content-Type": "application/json"}
                )
            wait_until(lambda: len(children(server.process.pid)) == 2)
            status, reply = fetch(server, "/v1/completions", {"prompt": "a", "guided_regex": "b"})
            assert status == 429
            assert b"2 requests are already waiting" in reply
            assert complete(server, max_tokens=1).usage.completion_tokens == 1
        wait_until(lambda: not children(server.process.pid))
        # Had it run into the limit, its refusal would now come from the cache, without a worker.
        with closing(connection):
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            wait_until(lambda: children(server.process.pid))


def test_a_worker_that_is_killed_is_replaced(tiny, jobs):
    async def main():
        async with AsyncLLM(tiny) as llm:
            slow = asyncio.create_task(llm.generate("a", grammar=endless()))
            await asyncio.to_thread(wait_until, lambda: jobs)
            os.kill(jobs[0].pid, signal.SIGKILL)
            with pytest.raises(EngineError, match="ended with -9"):
                await slow
            for text in "bc":
                assert (await llm.generate("a", choices=[text])).text == text
                jobs[-1].kill()
                jobs[-1].wait()

    asyncio.run(main())


def test_large_grammars_leave_the_cache_and_their_workers_are_replaced(tiny, monkeypatch, jobs):
    monkeypatch.setattr(compiler, "_MAX_CACHED_BYTES", 20 << 20)
    large = {"regex": r"\w" * 15_000, "max_tokens": 1}
    with LLM(tiny) as llm:
        llm.generate(["a\n", "b\n"], **large)
        assert [job.returncode for job in jobs] == [-signal.SIGKILL]
        for options in ({"regex": "a"}, {"regex": "b"}, {"regex": "a"}, large):
            llm.generate("a\n", **options)
    assert len(jobs) == 4


def test_a_schema_is_serialized_once_for_all_prompts(llm, jobs):
    calls = []

    class Flag(pydantic.BaseModel):
        is_set: bool

        @classmethod
        def model_json_schema(cls, **options):
            calls.append(options)
            return super().model_json_schema(**options)

    llm.generate(["a", "b", "c"], json_schema=Flag, max_tokens=1)
    assert (len(calls), len(jobs)) == (1, 1)


def test_a_worker_imports_nothing_slow():
    script = "import sys, headstart.constraints.worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydantic"} & set(modules)
