"""A list of prompts gives a list of results, from every call that can give one."""

import asyncio
from typing import Literal

import numpy as np
import pydantic
import pytest
import torch
from serving import MESSAGES, refusal

from headstart import AsyncLLM, RequestError

PROMPTS = ["An object", [9, 8, 7], MESSAGES]
CHATS = [MESSAGES, [{"role": "user", "content": "Another question"}]]
GREEDY = {"temperature": 0, "max_tokens": 40}


class Verdict(pydantic.BaseModel):
    is_it: Literal["yes", "no"]


def calls(of):
    return [
        (PROMPTS, lambda given: of.generate(given, **GREEDY)),
        (CHATS, lambda given: of.chat(given, **GREEDY)),
        (PROMPTS, lambda given: of.parse(given, Verdict, temperature=0)),
        (PROMPTS, lambda given: of.logits(given, positions=iter([0, -1]), token_ids=iter([4, 5]))),
        (PROMPTS, lambda given: of.score(given, [" x", " is a"])),
    ]


def test_each_result_is_that_of_its_prompt_alone(llm, tiny):
    expected = [[call(prompt) for prompt in prompts] for prompts, call in calls(llm)]
    np.testing.assert_equal([call(prompts) for prompts, call in calls(llm)], expected)
    np.testing.assert_equal([call(iter(prompts)) for prompts, call in calls(llm)], expected)
    np.testing.assert_equal(
        [call(prompts[:1]) for prompts, call in calls(llm)], [each[:1] for each in expected]
    )

    async def together():
        async with AsyncLLM(tiny) as other:
            return [await call(prompts) for prompts, call in calls(other)]

    np.testing.assert_equal(asyncio.run(together()), expected)


@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor])
def test_token_ids_in_any_container(llm, kind):
    rows = [[9, 8, 7], [5, 6, 7]]
    expected = [llm.logits(row) for row in rows]
    assert np.array_equal(llm.logits(kind(rows[0])), expected[0])
    assert np.array_equal(llm.logits(kind(rows)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", [], "b"]), r"prompt\[1\]: The prompt is empty"),
        (lambda llm: llm.generate([[10**6], "a"]), r"prompt\[0\]: The token id"),
        (lambda llm: llm.logits([[1, 2], [1]], positions=[1]), r"prompt\[1\]: The prompt has 1"),
        (lambda llm: llm.score(["a", "b", [5] * 2000], ["a"]), r"prompt\[2\]: The prompt has"),
        (lambda llm: llm.chat([MESSAGES, [{"content": "a"}]]), r"prompt\[1\]: messages\[0\]"),
        (lambda llm: llm.parse(["a", "b"], Verdict, max_tokens=1), r"prompt\[0\]: The answer"),
        (lambda llm: llm.generate(["a", "b"], temperature=-1), "temperature"),
        (lambda llm: llm.generate([10**6]), "The token id"),
        (lambda llm: llm.stream(["a", "b"]), "This is a list of prompts"),
        (lambda llm: llm.chat(CHATS, stream=True), "This is a list of prompts"),
        (lambda llm: llm.prefill(["a", "b"]), "This is a list of prompts"),
        (lambda llm: llm.tokenize(["a", "b"]), "This is a list of prompts"),
    ],
)
def test_an_error_names_the_prompt_that_is_to_blame(llm, call, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        call(llm)


def test_and_so_does_the_servers(server):
    error = refusal(server, "/v1/completions", prompt=[[5], [10**6], [6]])
    assert (error["param"], error["message"][:23]) == ("prompt", "prompt[1]: The token id")
