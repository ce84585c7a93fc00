"""How models write tool calls, and how tools are shown to one whose template knows none."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"


class CallFormat(NamedTuple):
    """A call is `opening`, then {"name": ..., "<arguments_key>": {...}}, then `closing`."""

    opening: str
    arguments_key: str
    closing: str
    separator: str | None  # None: the format has room for only one call


HERMES = CallFormat(f"{OPENING_TAG}\n", "arguments", f"\n{CLOSING_TAG}", "\n")  # also Qwen's
LLAMA_3 = CallFormat("", "parameters", "", None)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A whole call or, in a stream, what one token adds to it. Only its first piece is named."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        so_far = calls.get(piece.index)
        calls[piece.index] = (
            replace(so_far, arguments=so_far.arguments + piece.arguments) if so_far else piece
        )
    return list(calls.values())


def as_plain_messages(
    messages: Sequence[dict[str, Any]], tools: Sequence[object]
) -> list[dict[str, Any]]:
    """The tools, calls and results written into the messages' text, in the Hermes format."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            if before and before["role"] == "tool":  # templates often insist that roles alternate
                content = f"{plain.pop()['content']}\n{content}"
        calls = [_written(call["function"]) for call in message.get("tool_calls", ())]
        plain.append({"role": role, "content": "\n".join(filter(None, [content, *calls]))})
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = _written({"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}})
    offer = f"You can call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write:"
    return [{"role": "system", "content": "\n\n".join([*system, f"{offer}\n{example}"])}, *plain]


def _written(function: dict[str, Any]) -> str:
    call = {"name": function["name"], HERMES.arguments_key: function["arguments"]}
    return HERMES.opening + json.dumps(call, ensure_ascii=False) + HERMES.closing
