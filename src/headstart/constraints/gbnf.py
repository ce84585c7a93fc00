"""Translates llama.cpp's grammars (GBNF) into llguidance's dialect of Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from headstart.errors import RequestError

_ROOT_RULE = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


def is_gbnf(grammar: str) -> bool:
    return bool(_ROOT_RULE.search(grammar))


def to_lark(grammar: str) -> str:
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter has no error class of its own
        raise RequestError(f"The GBNF grammar is invalid: {error}", "grammar") from None
