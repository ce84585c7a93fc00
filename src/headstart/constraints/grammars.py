"""Writes each kind of constraint in llguidance's dialect of Lark."""

import re
from typing import NamedTuple

from llguidance import regex_to_lark

from headstart.constraints import gbnf, tool_calls
from headstart.constraints.json_schema.rules import TERMINALS, rules_for
from headstart.constraints.json_schema.scalars import literal
from headstart.constraints.stack import check_length
from headstart.errors import RequestError
from headstart.sampling.params import SamplingParams
from headstart.text.conversation import Conversation
from headstart.text.tools import CallFormat

# Rule options that llguidance accepts, but leaves to the engine to carry out.
_IGNORED_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+\s*\[[^\]\n]*\b(stop|temperature)\s*=", re.MULTILINE
)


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
    if conversation.must_call:
        return Grammar(f"start: calls\n{tool_calls.only(conversation, form)}{TERMINALS}", "tools")
    if params.constraints:
        rules = f"{_answer_rules(params)}\n{tool_calls.only(conversation, form)}"
        return _json("answer | calls", rules, "tools")
    return Grammar(f"start: reply\n{tool_calls.in_prose(conversation, form)}{TERMINALS}", "tools")


def _json(start: str, rules: str, param: str) -> Grammar:
    padded = Grammar(f"start: SPACE ({start})\n{rules}{TERMINALS}", param, b" \t\r\n")
    return Grammar(f"start: {start}\n{rules}{TERMINALS}", param, padded=padded)


def _answer_rules(params: SamplingParams) -> str:
    return rules_for(params.json_schema, "answer", "json_schema")


def _one_terminal(terminal: str, param: str) -> Grammar:
    _check_length(terminal, param)
    padded = Grammar(f'start: ANSWER\nANSWER: " "? ({terminal})', param, b" ")
    return Grammar(f"start: ANSWER\nANSWER: {terminal}", param, padded=padded)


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
