"""Reads a pickle as plain data. Nothing is imported or called: a call becomes a record of one.

The standard unpickler is not enough, even behind an allow-list: a few bytes make it reserve
gigabytes for its memo, or hash a tuple nested deeply enough to overflow the stack.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_ORDERED_DICT = "collections.OrderedDict"


class ForbiddenError(Exception):
    """The pickle names a function or class that is not on the allow-list."""


@dataclass(eq=False, repr=False)
class Call:
    """A call that the pickle asks for, recorded instead of made."""

    name: str  # module.name; or "persistent", for a reference to data outside the pickle
    arguments: Any = None  # None if the name stands alone
    state: Any = None


def read_pickle(stream: Any, allowed: re.Pattern[str]) -> Any:
    """The next pickle of a stream. Raises ValueError if it is malformed.

    The stream must be in memory or mapped: a file would allocate whatever length it is asked for.
    """
    machine = _Machine(allowed)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its pickle is malformed") from None


class _Machine:
    """Pickle's stack machine, for the opcodes that checkpoints use."""

    def __init__(self, allowed: re.Pattern[str]) -> None:
        self.stack: list[Any] = []
        self._allowed = allowed
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                if any(isinstance(key, tuple) for key in items[::2]):
                    raise ValueError("its pickle has a tuple for a key")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):  # an OrderedDict's attributes do not matter
                    stack[-1].state = state
            case _:
                stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._take(_TUPLES.get(opcode))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(self._take(2) if argument is None else argument.split(" "))
                if name != _ORDERED_DICT and not self._allowed.fullmatch(name):
                    raise ForbiddenError(ascii(name[:100]))
                return Call(name)
            case "REDUCE" | "NEWOBJ":
                callee, arguments = self._take(2)
                return {} if callee.name == _ORDERED_DICT else Call(callee.name, arguments)
            case "BINPERSID":
                return Call("persistent", self.stack.pop())
        if opcode not in _CONSTANTS and not _LITERALS.fullmatch(opcode):
            raise ValueError(f"its pickle uses the opcode {opcode}, which no checkpoint needs")
        return _CONSTANTS.get(opcode, argument)

    def _take(self, count: int | None) -> tuple[Any, ...]:
        """The last `count` values, or else those since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError(start)
        taken = tuple(self.stack[start:])
        del self.stack[start:]
        return taken
