"""llguidance recurses along a grammar's references, and a stack overflow would end the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from headstart.errors import RequestError

Result = TypeVar("Result")

MOST_CHARACTERS = 262_144  # of what a caller writes
_MOST_TRANSLATED = 8 * MOST_CHARACTERS  # our rules are longer, and so need less stack per character
# A chain of 5,000 rules overflows the usual 8 MiB. The stack is reserved, and seldom touched.
_LEAST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 8 << 20, 2048

_sizing = threading.Lock()  # the size of a new thread's stack is one setting for the process


def check_length(source: str, most: int = MOST_CHARACTERS) -> None:
    if len(source) > most:
        raise RequestError(
            f"It takes {len(source)} characters, and the limit is {most}. Shorten it."
        )


def on_deep_stack(grammar: str, work: Callable[[], Result]) -> Result:
    """Do `work` on a stack that is deep enough for any grammar of this length."""
    check_length(grammar, _MOST_TRANSLATED)
    size = _LEAST_STACK_BYTES + min(len(grammar), MOST_CHARACTERS) * _STACK_BYTES_PER_CHARACTER
    with ThreadPoolExecutor(1, "headstart-grammar") as thread:
        with _sizing:
            usual = threading.stack_size(size >> 20 << 20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
