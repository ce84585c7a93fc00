"""Writes each kind of constraint in llguidance's dialect of Lark."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from headstart.constraints import gbnf
from headstart.constraints.json_schema.rules import TERMINALS, rules_for
from headstart.constraints.json_schema.scalars import literal
from headstart.constraints.json_schema.sources import Loose
from headstart.constraints.stack import check_length
from headstart.errors import RequestError
from headstart.sampling.params import SamplingParams
from headstart.text.conversation import Conversation, Function
from headstart.text.tools import OPENING_TAG, CallFormat

logger = logging.getLogger(__name__)

# Rule options that llguidance accepts, but leaves to the engine to carry out.
_IGNORED_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+\s*\[[^\]\n]*\b(stop|temperature)\s*=", re.MULTILINE
)

_OUTLINE = {"type", "title", "description", "properties", "required"}


class Grammar(NamedTuple):
    lark: str
    param: str  # the option that it comes from
    padding: bytes = b""  # whitespace that may come before the answer, and is no part of it
    padded: "Grammar | None" = None  # the same answer behind optional whitespace

    @property
    def is_json(self) -> bool:
        return self.param in ("json_schema", "tools")


def for_answer(params: SamplingParams) -> Grammar | None:
    if params.json_schema is not None:
        return _json("answer", _answer_rules(params), "json_schema")
    if params.regex:
        # \d would otherwise admit the digits of every script.
        return _one_terminal(f"/{regex_to_lark(params.regex, use_ascii='d')}/", "regex")
    if params.choices:
        return _one_terminal(" | ".join(map(literal, params.choices)), "choices")
    return Grammar(_as_lark(params.grammar), "grammar") if params.grammar else None


def for_reply(
    params: SamplingParams, conversation: Conversation, form: CallFormat
) -> Grammar | None:
    """Calls are enforced if the conversation needs that, or if the answer has a schema."""
    functions = conversation.functions
    if not functions or not (params.constraints or conversation.enforces_calls):
        return for_answer(params)
    if params.constraints and params.json_schema is None and not conversation.must_call:
        (param,) = params.constraints
        raise RequestError(
            f"{param} cannot be combined with tools. Use a JSON Schema, or set tool_choice to "
            "none.",
            param,
        )
    calls = _call_rules(functions, form, conversation.may_call_several)
    if conversation.must_call:
        start = "start: opening calls"
    elif params.constraints:
        return _json("answer | opening calls", f"{_answer_rules(params)}\n{calls}", "tools")
    else:
        # Prose that opened with a brace could be taken for a call, and so escape the grammar.
        start = r"start: PROSE | lead calls" + "\n" + r"PROSE: /\s*[^\s{](?s:.*)/"
        tagged = f"lead: tag {literal(form.opening.removeprefix(OPENING_TAG))}\n"
        tagged += f"tag[lazy]: (PROSE? & ~IN_THOUGHT) {literal(OPENING_TAG)}\n"
        tagged += r"IN_THOUGHT: /(?s:.*)<think>/ ~/(?s:.*)<\/think>(?s:.*)/"
        start += "\n" + (tagged if form.opening else "lead: opening")
    return Grammar(f"{start}\n{calls}{TERMINALS}", "tools")


def _json(start: str, rules: str, param: str) -> Grammar:
    padded = Grammar(f"start: SPACE ({start})\n{rules}{TERMINALS}", param, b" \t\r\n")
    return Grammar(f"start: {start}\n{rules}{TERMINALS}", param, padded=padded)


def _answer_rules(params: SamplingParams) -> str:
    return rules_for(params.json_schema, "answer", "json_schema")


def _one_terminal(terminal: str, param: str) -> Grammar:
    _check_length(terminal, param)
    padded = Grammar(f'start: ANSWER\nANSWER: " "? ({terminal})', param, b" ")
    return Grammar(f"start: ANSWER\nANSWER: {terminal}", param, padded=padded)


def _call_rules(functions: Sequence[Function], form: CallFormat, several: bool) -> str:
    more = f" ({literal(form.separator)} opening call)*" if several and form.separator else ""
    names = [f"function{index}" for index in range(len(functions))]
    rules = [
        f"opening: {literal(form.opening)}",
        f"calls: call{more}",
        # In the pieces that JSON is cut into, so that a call and a JSON answer can begin alike.
        rf'call: "{{" "\"name\"" ": " ({" | ".join(names)}) {literal("}" + form.closing)}',
    ]
    for name, function in zip(names, functions, strict=True):
        head = f'"{function.name}"', ", ", f'"{form.arguments_key}"', ": "
        rules.append(f"{name}: {' '.join(map(literal, head))} {name}_arguments")
        rules.append(_argument_rules(function, f"{name}_arguments"))
    return "\n".join(rules)


def _argument_rules(function: Function, name: str) -> str:
    """Only a strict function promises its whole schema, and so only that can fail the request."""
    title, schema = f"The schema of {function.name}'s parameters", function.parameters or {}
    lists_none = not schema or (schema.get("properties") == {} and not schema.get("required"))
    if lists_none and schema.keys() <= _OUTLINE:
        schema = schema | {"additionalProperties": False}
    as_object = schema | {"type": "object", "nullable": False}
    if function.strict:
        if schema.get("type", "object") != "object":
            raise RequestError(f"{title} must have the type object.", "tools")
        return rules_for(as_object, name, "tools", title)
    try:
        return rules_for(Loose(as_object), name, "tools", title)
    except RequestError as error:
        logger.warning("%s is not strict, so any object is allowed: %r", title, str(error)[:500])
        return rules_for({"type": "object"}, name, "tools", title)


def _as_lark(grammar: str) -> str:
    _check_length(grammar, "grammar")
    if gbnf.is_gbnf(grammar):
        return gbnf.to_lark(grammar)
    if option := _IGNORED_OPTION.search(grammar):
        raise RequestError(
            f"The grammar cannot be enforced: a rule has the option {option[1]}. Remove it.",
            "grammar",
        )
    return grammar


def _check_length(source: str, param: str) -> None:
    try:
        check_length(source)
    except RequestError as error:
        raise RequestError(f"The constraint from {param} is too long. {error}", param) from None
