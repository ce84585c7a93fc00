"""Writes a GBNF grammar as rules and terminals of Lark."""

import json
import re

from headstart.constraints.gbnf.nodes import (
    Character,
    Choice,
    Node,
    Repeat,
    Sequence,
    reachable,
    recursion_to_repetition,
)
from headstart.constraints.gbnf.parser import parse
from headstart.constraints.gbnf.terminals import find_terminals
from headstart.errors import RequestError

_RULE = re.compile(r"(?:^|[\r\n])[ \t]*[\w-]+\s*::=")


def is_gbnf(grammar: str) -> bool:
    return bool(_RULE.search(grammar))


def to_lark(grammar: str) -> str:
    try:
        rules = parse(grammar)
        for rule in rules.values():
            recursion_to_repetition(rule)
    except RecursionError:
        raise RequestError(
            "The GBNF grammar is nested too deeply. Move its inner groups into rules.", "grammar"
        ) from None
    return _write(rules["root"])


def _write(root: Node) -> str:
    """Each node gets a numbered name: `T1` for a terminal, and `r1` for a rule."""
    lexed = find_terminals(root)
    nodes = reachable([root], lambda node: node.children)
    names = {node: f"{'T' if node in lexed else 'r'}{i}" for i, node in enumerate(nodes)}
    inline = {node: text for node in nodes if node in lexed and (text := _inline(node))}
    names |= inline

    lines = [f"start: {names[root]}"]
    for node in nodes:
        if node in inline:
            continue
        name, parts = names[node], [names[child] for child in node.children]
        if isinstance(node, Repeat):
            body = f"{parts[0]}{{{node.min_count},{node.max_count or ''}}}"
        elif not isinstance(node, Choice):
            body = " ".join(parts)
        elif node not in lexed and (plain := [names[c] for c in node.children if c in lexed]):
            # As one terminal, a thousand alternatives cost the parser no more than one.
            lines.append(f"{name.upper()}: {'|'.join(plain)}")
            body = "|".join([name.upper(), *(names[c] for c in node.children if c not in lexed)])
        else:
            body = "|".join(parts)
        lines.append(f"{name}: {body}")
    return "\n".join(lines)


def _inline(node: Node) -> str | None:
    """A string or a character class, if the node is one. These need no name."""
    parts = node.children if isinstance(node, Sequence) else [node]
    if all(characters := [_only_character(part) for part in parts]):
        return json.dumps("".join(characters), ensure_ascii=False).replace("\x7f", r"\u007f")
    if isinstance(node, Character):
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges) + "]/"
    return None


def _only_character(node: Node) -> str:
    if isinstance(node, Character) and len(node.ranges) == 1:
        ((low, high),) = node.ranges
        return chr(low) if low == high else ""
    return ""
