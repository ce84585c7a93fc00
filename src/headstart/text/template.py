"""A checkpoint's chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headstart.checkpoint import files
from headstart.errors import RequestError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, folder: Path, named_tokens: Mapping[str, str]) -> None:
        self._source = _read_source(folder)
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the assistant's next reply begins."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        plain = [self._plain(index, message) for index, message in enumerate(messages)]
        try:
            return self._template.render(
                messages=plain,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._named_tokens,
            )
        except (TemplateError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise RequestError(
                f"The model's chat template failed on these messages: {error}", "messages"
            ) from None

    @cached_property
    def _template(self) -> Template:
        if self._source is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or add "
                f"{files.CHAT_TEMPLATE} to its folder.",
                "messages",
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._source)

    def _plain(self, index: int, message: object) -> dict[str, Any]:
        """A message as templates expect it: with a role that they know, and a string of content."""
        where = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{where} must be an object with a role and content.", "messages")
        role, content = message["role"], message.get("content")
        if role == "developer" and "developer" not in (self._source or ""):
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
        return given | {"role": role, "content": content}


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _read_source(folder: Path) -> str | None:
    if (folder / files.CHAT_TEMPLATE).exists():
        return files.read_text(folder / files.CHAT_TEMPLATE)
    stored = files.read_json(folder / files.TOKENIZER_CONFIG, optional=True).get("chat_template")
    if isinstance(stored, list):
        named = {entry.get("name"): entry for entry in stored if isinstance(entry, dict)}
        stored = named.get("default", {}).get("template")
    return stored if isinstance(stored, str) else None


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
