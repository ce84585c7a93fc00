"""Writes each kind of constraint in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from headstart.constraints import gbnf
from headstart.constraints.schemas import prepared
from headstart.errors import RequestError
from headstart.sampling.params import SamplingParams
from headstart.text.conversation import Conversation, Function
from headstart.text.tools import OPENING_TAG, CallFormat

# Rule options that llguidance accepts, but leaves to the engine to carry out.
_IGNORED_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+\s*\[[^\]\n]*\b(stop|temperature)\s*=", re.MULTILINE
)

# In the pieces that llguidance cuts JSON into, so that a call and a JSON answer can begin alike.
_NAME_KEY = r'"{" "\"name\"" ": "'
_OUTLINE = {"type", "title", "description", "properties", "required"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammar(NamedTuple):
    lark: str
    param: str  # the option that it comes from


def for_answer(params: SamplingParams) -> Grammar | None:
    if params.json_schema is not None:
        return Grammar(f"start: %json {prepared(params.json_schema, 'json_schema')}", "json_schema")
    if params.regex:
        # \d would otherwise admit the digits of every script.
        return Grammar(f"start: /{regex_to_lark(params.regex, use_ascii='d')}/", "regex")
    if params.choices:
        alternatives = " | ".join(map(_literal, params.choices))
        return Grammar(f"start: CHOICE\nCHOICE: {alternatives}", "choices")
    return Grammar(_as_lark(params.grammar), "grammar") if params.grammar else None


def for_reply(
    params: SamplingParams, conversation: Conversation, form: CallFormat
) -> Grammar | None:
    """Calls are enforced if one is required, a function is strict, or the answer has a schema."""
    answer, functions = for_answer(params), conversation.functions
    if not functions or not (answer or conversation.must_call or any(f.strict for f in functions)):
        return answer
    if conversation.must_call:
        start = "start: opening calls"
    elif not answer:
        # Prose that opened with a brace could be taken for a call, and so escape the grammar.
        start = r"start: PROSE | lead calls" + "\n" + r"PROSE: /\s*[^\s{](?s:.*)/"
        tagged = f"lead: tag {_literal(form.opening.removeprefix(OPENING_TAG))}\n"
        tagged += f"tag[lazy]: PROSE? {_literal(OPENING_TAG)}"
        start += "\n" + (tagged if form.opening else "lead: opening")
    elif answer.param == "json_schema":
        start = "start: answer | opening calls\n" + answer.lark.replace("start", "answer", 1)
    else:
        raise RequestError(
            f"{answer.param} cannot be combined with tools. Use a JSON Schema, or set tool_choice "
            "to none.",
            answer.param,
        )
    return Grammar(
        f"{start}\n{_call_rules(functions, form, conversation.may_call_several)}", "tools"
    )


def _call_rules(functions: Sequence[Function], form: CallFormat, several: bool) -> str:
    more = f" ({_literal(form.separator)} opening call)*" if several and form.separator else ""
    names = [f"function{index}" for index in range(len(functions))]
    rules = [
        f"opening: {_literal(form.opening)}",
        f"calls: call{more}",
        f"call: {_NAME_KEY} ({' | '.join(names)}) {_literal('}' + form.closing)}",
    ]
    for name, function in zip(names, functions, strict=True):
        head = _literal(f'"{function.name}", "{form.arguments_key}": ')
        rules.append(f"{name}: {head} %json {_arguments(function)}")
    return "\n".join(rules)


def _arguments(function: Function) -> str:
    title, schema = f"The schema of {function.name}'s parameters", function.parameters or {}
    if schema.get("type", "object") != "object":
        raise RequestError(f"{title} must have the type object.", "tools")
    lists_none = not schema or (schema.get("properties") == {} and not schema.get("required"))
    if lists_none and schema.keys() <= _OUTLINE:
        schema = _NO_ARGUMENTS
    return prepared(schema | {"type": "object"}, "tools", title)


def _as_lark(grammar: str) -> str:
    if gbnf.is_gbnf(grammar):
        return gbnf.to_lark(grammar)
    if option := _IGNORED_OPTION.search(grammar):
        raise RequestError(
            f"The grammar cannot be enforced: a rule has the option {option[1]}. Remove it.",
            "grammar",
        )
    return grammar


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
