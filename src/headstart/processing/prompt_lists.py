"""Calls that take one prompt or a list of them, and give one result or a list of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from headstart.engine.outputs import Completion
from headstart.engine.request import Request
from headstart.errors import RequestError

Result = TypeVar("Result")

_ABOUT_A_PROMPT = "prompt", "messages", "positions"


class Prepared(NamedTuple, Generic[Result]):
    """A call that is ready to run: its requests, and what makes its result from their outputs."""

    requests: list[Request]
    result: Callable[[list[Completion]], Result]


def prepare_each(
    given: Any, prepare: Callable[[Any], Prepared[Result]], *, may_be_empty: bool = False
) -> Prepared[Result | list[Result]]:
    """Nothing runs until every prompt has been checked.

    An empty list is one empty prompt, unless the list of prompts `may_be_empty`.
    """
    if not _is_batch(given := listed(given), may_be_empty):
        one = prepare(given)
        return Prepared(one.requests, one.result)
    parts = map_prompts(prepare, list(given))

    def result(outputs: list[Completion]) -> list[Result]:
        rest = iter(outputs)
        return map_prompts(
            lambda part: part.result([*islice(rest, len(part.requests))]), parts, always=True
        )

    return Prepared([request for part in parts for request in part.requests], result)


def map_prompts(
    function: Callable[[Any], Result], prompts: Sequence[Any], *, always: bool = False
) -> list[Result]:
    """If there are several, an error begins with the place of the one that caused it.

    An option that they all share fails at the first, which is then not named, unless `always`.
    """
    results = []
    for index, prompt in enumerate(prompts):
        try:
            results.append(function(prompt))
        except RequestError as error:
            is_to_blame = always or index > 0 or (error.param or "").startswith(_ABOUT_A_PROMPT)
            if is_to_blame and len(prompts) > 1:
                error.args = (f"prompt[{index}]: {error}",)
            raise
    return results


def only_one(prompt: Any) -> Any:
    """For the calls that take no list of prompts."""
    if _is_batch(prompt := listed(prompt)):
        raise RequestError(
            "This is a list of prompts, where one is expected. Give them one at a time.", "prompt"
        )
    return prompt


def listed(given: Any) -> Any:
    """An iterator as a list, so that it can be read more than once. Anything else as it is."""
    return list(given) if isinstance(given, Iterator) else given


def _is_batch(given: Any, may_be_empty: bool = False) -> bool:
    """Whether it is a list of prompts, rather than one list of token ids or of messages."""
    if not _is_list(given):
        return False
    return next((isinstance(first, str) or _is_list(first) for first in given), may_be_empty)


def _is_list(given: object) -> bool:
    if isinstance(given, str | bytes | Mapping):
        return False
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0  # or a tensor's element
