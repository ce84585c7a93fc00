"""A checkpoint's chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import RequestError
from headstart.text.conversation import Conversation
from headstart.text.sandbox import Sandbox, render
from headstart.text.tools import HERMES, LLAMA_3, OPENING_TAG, CallFormat, as_plain_messages

# Put at the end of a message that is to be continued, to find that place in the rendered text.
_CUT_HERE = "\x00headstart\x00"


class _Compiled(NamedTuple):
    template: Template
    knows_tools: bool


class ChatTemplate:
    def __init__(
        self, found: Files, named_tokens: Mapping[str, str], fallback: str | None = None
    ) -> None:
        sources = _read_sources(found)
        self.source = sources.get("default", fallback)
        self._tool_source = sources.get("tool_use", self.source)
        self._named_tokens = named_tokens

    @property
    def call_format(self) -> CallFormat:
        source = self._tool_source or ""
        return LLAMA_3 if "ipython" in source and OPENING_TAG not in source else HERMES

    def render(self, conversation: Conversation) -> str:
        """The conversation, up to where the model is to go on."""
        given = conversation.messages
        if isinstance(given, str) or not isinstance(given, Sequence) or not given:
            raise RequestError("messages must be a list of at least one message.", "messages")
        messages = [self._plain(f"messages[{i}]", message) for i, message in enumerate(given)]
        if not conversation.continue_final_message:
            return self._render(conversation, messages)

        messages[-1]["content"] += _CUT_HERE + " "
        text, found, rest = self._render(conversation, messages).rpartition(_CUT_HERE)
        if not found:
            raise RequestError(
                "The model's chat template leaves out the final message, so it cannot be "
                "continued. Send a plain prompt instead.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims it

    def _render(self, conversation: Conversation, messages: list[dict[str, Any]]) -> str:
        shown = conversation.tools if conversation.functions else ()
        tools = [tool.model_dump(exclude_none=True) for tool in shown]
        source = self._tool_source if tools else self.source
        if source is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or add "
                f"{files.CHAT_TEMPLATE} to its folder.",
                "messages",
            )
        try:
            template, knows_tools = _compile(source)
            if not knows_tools and (tools or any("tool_calls" in each for each in messages)):
                messages = as_plain_messages(messages, tools)
            return render(
                template,
                {"documents": None, **self._named_tokens, **conversation.chat_template_kwargs},
                messages=messages,
                tools=tools or None,
                add_generation_prompt=conversation.opens_reply,
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise RequestError(
                f"The model's chat template failed on these messages: {error}", "messages"
            ) from None

    def _plain(self, where: str, message: object) -> dict[str, Any]:
        """A message as templates expect it: with a role that they know, and a string of content."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{where} must be an object with a role and content.", "messages")
        role, content = message["role"], message.get("content")
        if role == "developer" and "developer" not in (self.source or ""):
            role = "system"
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        elif content is None and role == "assistant":
            content = ""
        if not isinstance(content, str):
            raise RequestError(
                f"{where}.content must be a string or a list of text parts.", "messages"
            )
        # Templates ask whether a field is there, and clients send the ones that are not as null.
        given = {name: value for name, value in message.items() if value not in (None, [])}
        if "tool_calls" in given:
            given["tool_calls"] = _parsed_calls(where, given["tool_calls"])
        return given | {"role": role, "content": content}


@lru_cache(maxsize=8)
def _compile(source: str) -> _Compiled:
    environment = Sandbox(
        optimized=False,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = environment.parse(source)
    knows_tools = any(variable.name == "tools" for variable in tree.find_all(nodes.Name))
    return _Compiled(environment.load(tree), knows_tools)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _read_sources(found: Files) -> dict[str, str]:
    """Templates by name. `default` is the usual one."""
    if files.CHAT_TEMPLATE in found:
        paths = {"default": files.CHAT_TEMPLATE, "tool_use": files.TOOL_TEMPLATE}
        return {name: found.text(path) for name, path in paths.items() if path in found}
    stored = found.json(files.TOKENIZER_CONFIG).get("chat_template")
    entries = stored if isinstance(stored, list) else [{"name": "default", "template": stored}]
    return {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }


def _parsed_calls(where: str, calls: Any) -> list[dict[str, Any]]:
    """Clients send a call's arguments as a JSON string, and templates expect an object."""
    try:
        functions = [(call, call["function"]["name"], call["function"]) for call in calls]
    except (TypeError, LookupError):
        raise RequestError(
            f"{where}.tool_calls must be a list of objects, each with a function that has a name.",
            "messages",
        ) from None
    parsed = []
    for call, name, function in functions:
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # a model may have written them wrongly
                arguments = json.loads(arguments)
        parsed.append({**call, "function": {"name": name, "arguments": arguments}})
    return parsed


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and Unicode, which the model never saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
