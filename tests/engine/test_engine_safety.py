"""No request can end the engine, and no fork can hang on it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import toy_engine

from headstart import EngineError, RequestError
from headstart.engine.outputs import Completion


class Panic(BaseException):
    """As a Rust library raises."""


def panic(*_):
    raise Panic


def answering(token):
    return lambda *_: Completion(
        text="", token_ids=[token], finish_reason=None, prompt_tokens=1, cached_tokens=0
    )


@pytest.mark.parametrize(
    ("fields", "methods", "error", "message"),
    [
        ({"prompt_token_ids": [10**6] * 9}, {}, RequestError, "Token 1000000 is not in the model"),
        ({"prompt_token_ids": [-1] * 9}, {}, RequestError, "Token -1 is not"),
        ({"prompt_token_ids": []}, {}, RequestError, "has 0 tokens"),
        ({"prompt_token_ids": [5] * 10**6}, {}, RequestError, "the KV cache takes"),
        ({"suffix_token_ids": [10**6]}, {}, RequestError, "Token 1000000 is not"),
        ({"tenant": None}, {}, AttributeError, "salt|scopes"),
        ({}, {"start": panic}, EngineError, "failed with Panic"),
        ({"prompt_token_ids": [5]}, {}, RequestError, "logits beyond"),
        ({}, {"consume": panic}, EngineError, "failed with Panic"),
        ({}, {"consume": answering(10**6)}, RequestError, "Token 1000000 is not"),
        ({}, {"propose": panic}, None, ""),
        ({}, {"propose": lambda *_: [5, 10**6]}, None, ""),
    ],
)
def test_a_broken_request_fails_alone(llm, fields, methods, error, message):
    options = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    expected, client = llm.generate("An", **options), llm._client
    other, broken = (client.input_processor.request("An", options) for _ in range(2))
    consumer = broken.task.start(broken)
    vars(consumer).update(methods)
    broken.task.start = methods.get("start", lambda _: consumer)
    broken = replace(broken, **fields)
    deltas = client.stream([other])
    tokens = next(deltas)[1].token_ids
    if error:
        with pytest.raises(error, match=message):
            client.run([broken])
    else:
        assert client.run([broken])[0].token_ids == expected.token_ids
    assert tokens + [each for _, delta in deltas for each in delta.token_ids] == expected.token_ids
    assert client.healthy


def test_a_processor_class_that_cannot_start_fails_alone_on_a_cached_prompt(llm):
    class Broken:
        def __init__(self):
            raise LookupError

    for _ in range(2):
        with pytest.raises(EngineError, match="Broken raised LookupError"):
            llm.generate("An object", logits_processors=[Broken])
        assert llm.generate("An object", max_tokens=1).token_ids


def test_ctrl_c_still_stops_an_engine_on_the_main_thread():
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = toy_engine.new_engine(4)
    toy_engine.add(engine, [1], 1).consumer.consume = interrupt
    with pytest.raises(KeyboardInterrupt):
        engine.step()


FORK = """
import os, sys, headstart

def ask(llm):
    return llm.generate("An", max_tokens=5, temperature=0).token_ids

llm = headstart.LLM(sys.argv[1], threads=2)
expected = ask(llm)
if os.fork() == 0:
    try:
        ask(llm)
    except headstart.EngineError as error:
        print(error)
    with headstart.LLM(sys.argv[1], threads=2) as own:
        print(ask(own) == expected)
else:
    print(os.wait()[1], ask(llm) == expected)
"""


def test_after_a_fork_the_child_gets_an_error_and_can_load_its_own(tiny):
    done = subprocess.run([sys.executable, "-c", FORK, tiny], capture_output=True, timeout=60)
    error, *rest = done.stdout.decode().splitlines()
    assert "Load it in this process, after the fork" in error
    assert rest == ["True", "0 True"]
