"""Limits a grammar's length, and compiles it on a stack that is deep enough for that length.

llguidance recurses along a grammar's references, and a stack overflow would end the process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from headstart.errors import RequestError

Result = TypeVar("Result")

MAX_CHARACTERS = 262_144  # of what a caller writes
_MAX_TRANSLATED = 8 * MAX_CHARACTERS  # our rules are longer, and so need less stack per character
# A chain of 5,000 rules overflows the usual 8 MiB. The stack is reserved, and seldom touched.
_MIN_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 8 << 20, 2048
MAX_STACK_BYTES = _MIN_STACK_BYTES + MAX_CHARACTERS * _STACK_BYTES_PER_CHARACTER

_sizing = threading.Lock()  # the size of a new thread's stack is one setting for the process


def check_length(source: str, max_characters: int = MAX_CHARACTERS) -> None:
    if len(source) > max_characters:
        raise RequestError(
            f"It takes {len(source)} characters, and the limit is {max_characters}. Shorten it."
        )


def on_deep_stack(grammar: str, work: Callable[[], Result]) -> Result:
    """Do `work` on a stack that is deep enough for any grammar of this length."""
    check_length(grammar, _MAX_TRANSLATED)
    size = _MIN_STACK_BYTES + min(len(grammar), MAX_CHARACTERS) * _STACK_BYTES_PER_CHARACTER
    with ThreadPoolExecutor(1, "headstart-grammar") as thread:
        with _sizing:
            previous_size = threading.stack_size(size >> 20 << 20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(previous_size)
        return result.result()
