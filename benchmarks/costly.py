"""Requests that cost far more than their neighbours, each as a function of its size."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

_ONE_TOKEN = {"prompt": "One, two,", "max_tokens": 1}


class Costly(NamedTuple):
    """`body` gives the request for a size. `usual` is about the largest that users often send."""

    usual: int
    body: Callable[[int], dict[str, Any]]
    path: str = "/v1/completions"


def _numbers(count: int) -> list[str]:
    """New ones each time, so that no cache has seen them."""
    return [str(random.randrange(10**9)) for _ in range(count)]


def _patterns(count: int) -> dict[str, Any]:
    values = {f"^a{number}x": {"type": "integer"} for number in _numbers(count)}
    return _ONE_TOKEN | {"json_schema": {"type": "object", "patternProperties": values}}


def _ambiguous(tokens: int) -> dict[str, Any]:
    grammar = 'start: w+\nw: /[a-z]/ | " " | w w'
    lengths = {"min_tokens": tokens, "max_tokens": tokens}
    return _ONE_TOKEN | lengths | {"grammar": grammar, "top_p": 0.9, "n": 4, "seed": 0}


REQUESTS = {
    "Prompts in one request": Costly(100, lambda size: _ONE_TOKEN | {"prompt": _numbers(size)}),
    "Outputs of one prompt": Costly(12, lambda size: _ONE_TOKEN | {"n": size, "max_tokens": 4}),
    "Bytes of `cache_salt`, 128 outputs": Costly(
        100_000, lambda size: _ONE_TOKEN | {"cache_salt": "s" * size, "n": 128}
    ),
    "`stop_token_ids`, 128 outputs": Costly(
        4_000, lambda size: _ONE_TOKEN | {"stop_token_ids": list(range(size)), "n": 128}
    ),
    "Tokens that a choice forces, 32 outputs": Costly(
        6, lambda size: _ONE_TOKEN | {"choices": ["7" * 200], "n": 32, "max_tokens": size}
    ),
    "`patternProperties`": Costly(30, _patterns),
    "Tokens under an ambiguous grammar, 4 outputs": Costly(4, _ambiguous),
    "Continuations to score": Costly(
        30, lambda size: {"prompt": "One, two,", "continuations": _numbers(size)}, "/v1/score"
    ),
    "Rows of logits": Costly(
        100, lambda size: {"prompt": [5], "positions": [0] * size}, "/v1/logits"
    ),
    "Bytes to tokenize": Costly(100_000, lambda size: {"prompt": "1" * size}, "/tokenize"),
}
