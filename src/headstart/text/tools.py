"""How models write tool calls, and how tools are shown to one whose template knows none."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
OPENING_RESULT, CLOSING_RESULT = "<tool_response>", "</tool_response>"
OPENING_THOUGHT, CLOSING_THOUGHT = "<think>", "</think>"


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
    """A whole call or, in a stream, what one token adds to it. The first delta has the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


def join_calls(deltas: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for delta in deltas:
        so_far = calls.get(delta.index)
        calls[delta.index] = (
            replace(so_far, arguments=so_far.arguments + delta.arguments) if so_far else delta
        )
    return list(calls.values())


def as_plain_messages(
    messages: Sequence[dict[str, Any]], tools: Sequence[object], *, has_system_role: bool = True
) -> list[dict[str, Any]]:
    """The tools, calls and results written into the messages' text.

    A model that was not trained on tools imitates the turns before its own: it makes its last call
    again, and echoes any tags around a result. So a call that has a result is not shown as the
    assistant's turn. Both are added to the user's turn, in plain words.

    The tools are offered in the system message or, without that role, in the first user turn.
    """
    plain: list[dict[str, Any]] = []
    for message, results in _with_results(messages):
        calls = list(message.get("tool_calls", ()))
        reports = [_format_result(result, calls) for result in results]
        text = "\n".join(filter(None, [message["content"], *map(_format_call, calls)]))
        if text or not results:
            _add_turn(plain, message["role"], text)
        for report in reports:
            _add_turn(plain, "user", report)
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = _format_call({"function": {"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}}})
    offer = (
        f"You can call these functions:\n{listing}\n\n"
        f"If you need one, reply only with its call:\n{example}\n"
        "If its result is already given, answer the user in your own words."
    )
    if has_system_role:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        return [{"role": "system", "content": "\n\n".join([*system, offer])}, *plain]
    for turn in plain:
        if turn["role"] == "user":
            turn["content"] = f"{offer}\n\n{turn['content']}"
            return plain
    return [{"role": "user", "content": offer}, *plain]


def _with_results(
    messages: Sequence[dict[str, Any]],
) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each message that is not a result, with the results that follow it."""
    groups: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
    for message in messages:
        if message["role"] != "tool":
            groups.append((message, []))
        elif groups:
            groups[-1][1].append(message)
        else:
            groups.append(({"role": "user", "content": ""}, [message]))
    return groups


def _format_result(result: dict[str, Any], calls: list[dict[str, Any]]) -> str:
    """A result as text. Its call, found by id or else by order, is removed from `calls`."""
    for index, call in enumerate(calls):
        if result.get("tool_call_id") in (None, call.get("id")):
            function = calls.pop(index)["function"]
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            return f"Result of {function['name']}({arguments}):\n{result['content']}"
    return f"Result of a function:\n{result['content']}"


def _add_turn(turns: list[dict[str, Any]], role: str, text: str) -> None:
    if turns and turns[-1]["role"] == role == "user":  # templates often insist that roles alternate
        text = f"{turns.pop()['content']}\n\n{text}"
    turns.append({"role": role, "content": text})


def _format_call(call: dict[str, Any]) -> str:
    function = call["function"]
    fields = {"name": function["name"], HERMES.arguments_key: function["arguments"]}
    return HERMES.opening + json.dumps(fields, ensure_ascii=False) + HERMES.closing
