"""Jinja's sandbox for chat templates, extended with limits on time and output size.

A template comes with the checkpoint, so it is untrusted. Every loop, call, filter and growing
operator checks the clock, and an operation that multiplies a size is checked before it runs.
"""

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS, MAX_SIZE = 2.0, 2**24  # of the thread's CPU time; characters or items

_SIZED = str, list, tuple
_WIDE_FIELD = re.compile(r"[%{][^%{}\s]*(\d{7}|\*|:[^{}]*\{)")
_deadlines = ContextVar("deadlines", default=(math.inf, math.inf))  # wall clock, thread clock


class LimitError(TemplateError):
    """A template took too long, or made too much."""


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def load(self, tree: nodes.Template) -> Template:
        """Compile a template with the checks. Call it after all the filters have been added."""
        self.filters = {name: _bounded(name, each) for name, each in self.filters.items()}
        self.filters["checked"] = _checked
        del self.globals["lipsum"]
        return self.from_string(_Checkpoints().visit(tree).set_environment(self))

    def concat(self, parts: Iterable[str]) -> str:
        collected, size = [], 0
        for part in parts:
            _check(size := size + len(part))
            collected.append(part)
        return "".join(collected)

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, str):
            _check_before_call(function.__name__, [owner, *given, *named.values()])
        return _checked(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # nearly every operator that a template runs
            return _checked(left + right)
        are_numbers = isinstance(left, int) and isinstance(right, int)
        if are_numbers and operator in ("*", "**"):
            bits = (
                left.bit_length() * abs(right) if operator == "**" else (left * right).bit_length()
            )
            _check(bits * 4096)  # long arithmetic takes more than linear time
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _check(left * _size(right) if isinstance(left, int) else right * _size(left))
        elif operator == "%" and isinstance(left, str):
            _check_before_call("format", [left, right])
        return _checked(super().call_binop(context, operator, left, right))


def render(template: Template, *variables: Mapping[str, Any], **more: Any) -> str:
    _deadlines.set((time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS))
    return template.render(*variables, **more)


class _Checkpoints(NodeTransformer):
    """Inserts a check into loops and `~`, for which Jinja's sandbox has no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_through_check(nodes.Name("none", "load"))))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through_check(node)


def _through_check(value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, "checked", [], [], None, None, lineno=value.lineno or 1)


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # its environment or context

    @wraps(function)
    def run(*given: Any, **named: Any) -> Any:
        arguments = [*given[skipped:], *named.values()]
        if name == "join":  # reorder the arguments as for str.join, and materialize the items
            given = (*given[:skipped], items := list(given[skipped]), *given[skipped + 1 :])
            arguments = [arguments[1] if arguments[1:] else "", items]
        _check_before_call(name, arguments)
        return _checked(function(*given, **named))

    return run


def _check_before_call(name: str, arguments: list[Any]) -> None:
    """Refuse a filter or string method whose result would be too large. Its subject comes first."""
    match name, arguments:
        case "replace", [str(text), str(old), str(new), *_]:
            _check(text.count(old) * len(new))
        case "join", [str(separator), list() | tuple() | str() as items]:
            _check(len(items) * len(separator) + _size(items))
        case "format" | "format_map", [str(form), *values]:
            fields = form.count("%") + form.count("{")
            _check(MAX_SIZE + 1 if _WIDE_FIELD.search(form) else fields * _size(values))
        case "indent" | "expandtabs" | "wordwrap", [str(text), *rest]:
            breaks = len(text) if name == "wordwrap" else text.count("\n") + text.count("\t") + 1
            _check(breaks * max((x if isinstance(x, int) else _size(x) for x in rest), default=0))
        case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice" | "tojson", [_, *rest]:
            _check(max((x for x in rest if isinstance(x, int)), default=0))


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(len(item) if isinstance(item, str | list | tuple) else 1 for item in value) or 1
    return len(value) if isinstance(value, str) else 1


def _checked(value: Any) -> Any:
    _check(len(value) if isinstance(value, _SIZED) else 0)
    return value


def _check(size: float) -> None:
    if size > MAX_SIZE:
        raise LimitError(f"it would make more than {MAX_SIZE} characters or items")
    # The thread's clock takes a system call, and cannot have run out before the wall's.
    by_wall, by_thread = _deadlines.get()
    if time.monotonic() > by_wall and time.thread_time() > by_thread:
        raise LimitError(f"it ran for more than {MAX_SECONDS:g} seconds")
