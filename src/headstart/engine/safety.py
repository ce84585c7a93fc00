"""Keeps one request's fault from ending the engine that all requests share.

The intake should have refused a bad request already. These checks hold whatever it missed.
"""

import logging
from collections.abc import Sequence
from itertools import takewhile

from headstart.engine.request import Request
from headstart.errors import EngineError, RequestError

logger = logging.getLogger(__name__)


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        stray = next(token for token in tokens if not 0 <= token < vocab_size)
        raise RequestError(f"Token {stray} is not in the model's vocabulary of {vocab_size}.")


def draft_for(request: Request, streams: int, vocab_size: int) -> list[int]:
    """A draft changes only speed, so a request whose drafter fails goes on without one."""
    assert request.guess
    try:
        draft = request.guess(request.tokens, streams)
    except BaseException as error:
        logger.warning("A request goes on without drafts", exc_info=request_failure(error))
        request.guess = None
        return []
    return list(takewhile(lambda token: 0 <= token < vocab_size, draft))


def request_failure(error: BaseException) -> Exception:
    """What to tell the one request that raised this. A panic in a Rust library is no Exception."""
    if isinstance(error, Exception):
        return error
    if isinstance(error, KeyboardInterrupt):  # where the engine runs on the main thread
        raise error
    failure = EngineError(f"The request failed with {type(error).__name__}.")
    failure.__cause__ = error
    return failure
