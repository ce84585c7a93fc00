"""The caller's own logits processors, in the library and as the server's plugins."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from checkpoints import VOCAB
from serving import chat, complete, refusal, running_server

from headstart import EngineError, RequestError, SettingsError
from headstart.server.plugins import Plugins

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}

PLUGINS = """
class Count:
    token = 69

    def __call__(self, token_ids, logits):
        self.token += 1
        logits[self.token] += 1000
        return logits

def fail_late(token_ids, logits):
    if len(token_ids) > 3:
        raise OSError("/a/secret/path")
    return logits

answer = 42
"""


def test_a_processor_sees_each_row_once_and_logprobs_stay_raw(llm):
    prompt, calls = [5, 6, 7] * 9, []  # repetitive, so that some rows are drafted

    def least_likely(token_ids, logits):
        calls.append((token_ids.copy(), logits.copy()))
        token_ids.clear()
        logits *= -1
        return logits.tolist()

    answer = llm.generate(prompt, logits_processors=[least_likely], logprobs=0, **GREEDY)
    tokens = prompt + answer.token_ids
    rows = llm.logits(tokens)[len(prompt) - 1 : -1]
    assert [seen for seen, _ in calls] == [tokens[:n] for n in range(len(prompt), len(tokens))]
    assert np.array_equal([row for _, row in calls], rows)
    assert answer.token_ids == rows.argmin(1).tolist()
    assert {entry.rank for entry in answer.logprobs} == {VOCAB}


def test_a_processor_cannot_undo_a_constraint(llm):
    answer = llm.generate("a", logits_processors=[lambda *_: np.zeros(VOCAB)], regex="[xy]{9}")
    assert (len(answer.text), answer.text.strip("xy")) == (9, "")


@pytest.mark.parametrize(
    ("processor", "kind", "message"),
    [
        (lambda *_: 1 / 0, EngineError, "<lambda> raised ZeroDivisionError"),
        (lambda *_: sys.exit(), EngineError, "raised SystemExit"),
        (lambda *_: next(iter(())), EngineError, "raised StopIteration"),
        (lambda: 0, EngineError, "raised TypeError"),
        (lambda *_: None, EngineError, f"must return {VOCAB} numbers"),
        (lambda *_: "text", EngineError, "must return"),
        (lambda _, logits: logits[:-1], EngineError, "must return"),
        (lambda _, logits: logits * np.nan, EngineError, "none of them NaN"),
        (lambda _, logits: logits - np.inf, RequestError, "No token is possible"),
    ],
)
def test_a_faulty_processor_fails_its_own_request_only(llm, processor, kind, message):
    bystander = llm.stream("a", **GREEDY | {"max_tokens": 300})
    pieces = [next(bystander)]
    with pytest.raises(kind, match=message):
        llm.generate("a", logits_processors=[processor])
    expected = llm.generate("a", **GREEDY | {"max_tokens": 300}).text
    assert "".join(map(str, [*pieces, *bystander])) == expected


def test_a_processor_that_calls_its_own_model_is_an_error_and_no_deadlock(llm):
    with pytest.raises(EngineError) as raised:
        llm.generate("a", logits_processors=[lambda tokens, _: llm.logits(tokens)[-1]])
    assert "cannot call its own model" in str(raised.value.__cause__)


def test_plugins_by_name_in_the_server(tiny, llm, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    flags = "--plugin", "mine:Count", "--plugin", "mine:fail_late"
    with running_server(tiny, *flags, cwd=tmp_path, expect_traceback=True) as server:

        def count(_):
            reply = chat(server, n=2, max_tokens=5, extra_body={"logits_processors": ["Count"]})
            return [choice.message.content for choice in reply.choices]

        failing = {"temperature": 0, "extra_body": {"logits_processors": ["fail_late"]}}
        with ThreadPoolExecutor(4) as pool:
            counts = pool.map(count, range(8))
            with pytest.raises(
                openai.InternalServerError, match="fail_late raised OSError"
            ) as whole:
                complete(server, [5], **failing)
            with pytest.raises(openai.APIError, match="fail_late raised OSError"):
                list(complete(server, [5], **failing, stream=True))
        assert list(counts) == [[llm.detokenize(range(70, 75))] * 2] * 8
        assert "secret" not in str(whole.value)
        error = refusal(server, "/v1/completions", prompt="a", logits_processors=["answer"])
        assert "It has: Count, fail_late" in error["message"]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["mine"], "module:object"),
        (["absent_module:f"], "No module named 'absent_module'"),
        (["mine:absent"], "no attribute 'absent'"),
        (["mine:answer"], "not callable"),
        (["mine:Count", "other:Count"], "Two plugins are named Count"),
    ],
)
def test_a_bad_plugin_is_named(tmp_path, monkeypatch, specs, message):
    (tmp_path / "mine.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SettingsError, match=message):
        Plugins(specs)
