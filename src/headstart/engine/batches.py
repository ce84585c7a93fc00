"""Calls that take one prompt or a list of them, and give one result or a list of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from headstart.engine.completion import Completion
from headstart.engine.request import Request
from headstart.errors import RequestError

Result = TypeVar("Result")

_ABOUT_A_PROMPT = "prompt", "messages", "positions"


class Prepared(NamedTuple, Generic[Result]):
    """A call that is ready to run: its requests, and what makes its result of their answers."""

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
    parts = []
    for index, prompt in enumerate(given):
        with naming_prompt(index):
            parts.append(prepare(prompt))

    def result(answers: list[Completion]) -> list[Result]:
        rest, results = iter(answers), []
        for index, part in enumerate(parts):
            with naming_prompt(index, always=True):
                results.append(part.result(list(islice(rest, len(part.requests)))))
        return results

    return Prepared([request for part in parts for request in part.requests], result)


@contextmanager
def naming_prompt(index: int, *, always: bool = False) -> Iterator[None]:
    """Begins an error with the prompt's place in its list.

    An option that all the prompts share fails at the first of them, which is not to blame.
    """
    try:
        yield
    except RequestError as error:
        if always or index or (error.param or "").startswith(_ABOUT_A_PROMPT):
            error.args = (f"prompt[{index}]: {error}",)
        raise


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
