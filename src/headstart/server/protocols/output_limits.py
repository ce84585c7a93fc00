"""Limits on what one request may ask for, however idle the server is."""

from collections.abc import Sequence

from headstart.engine.request import Request
from headstart.errors import RequestError

_MAX_OUTPUTS = 1024
_MAX_LOGPROBS = 2**22  # each takes hundreds of bytes until the reply has been sent


def check_num_outputs(count: int) -> None:
    if count > _MAX_OUTPUTS:
        raise RequestError(
            f"This request asks for over {_MAX_OUTPUTS} answers, counting n for each prompt. "
            "Split it into several.",
            "prompt",
        )


def check_logprobs(requests: Sequence[Request]) -> None:
    """A single output is exempt. The context bounds it, and without max_tokens it may fill that."""
    if len(requests) > 1 and sum(each.task.max_logprobs for each in requests) > _MAX_LOGPROBS:
        raise RequestError(
            f"This request could give over {_MAX_LOGPROBS} log-probabilities, counting every "
            "answer's tokens and their alternatives. Split it, ask for fewer alternatives, or set "
            "a lower limit on new tokens.",
            "logprobs",
        )
