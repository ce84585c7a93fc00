"""What a handler gets and gives."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from headstart.deployment.base import Behaviour
from headstart.engine.completion import Completion
from headstart.engine.request import Request
from headstart.errors import Fault, RequestError
from headstart.sampling.logprobs import TokenLogprob, finite_logprob
from headstart.sampling.params import Alternatives
from headstart.server.failures import first_problem
from headstart.server.formats import Constrained
from headstart.server.guards.limits import check_choices, check_json
from headstart.server.served import Served
from headstart.validation import Items

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)

# The old handlers knew nothing of a checkpoint's generation_config.json.
_PLAIN = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class PayloadError(RequestError):
    """A body that the old handler would have raised on, which its server has a status for."""


class Framing(NamedTuple):
    streams: bool
    media_type: str | None = None
    indent: int | None = 2
    prefix: bytes = b""
    suffix: bytes = b""

    def encode(self, part: object) -> bytes:
        if not isinstance(part, str | bytes):
            part = json.dumps(part, indent=self.indent, ensure_ascii=False)
        data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
        return self.prefix + data + self.suffix


RAW = Framing(streams=False)
JSON = Framing(False, "application/json")
CHUNKS = Framing(streams=True)
JSON_LINES = Framing(True, "application/jsonlines", None, b"", b"\n")
EVENTS = Framing(True, "text/event-stream", None, b"data: ", b"\n\n")


class Answer(NamedTuple):
    parts: AsyncGenerator[Any]  # just one, unless the framing streams
    framing: Framing
    last_words: Json | None = None  # for a stream that fails, if not the protocol's usual error


class _TgiGrammar(BaseModel):
    type: Literal["json", "json_schema", "regex"]
    value: Any


class Extras(Constrained):
    """The optional fields that every handler takes."""

    logprobs: bool | Alternatives | None = None
    logits_processors: Items[str] | None = None
    grammar: _TgiGrammar | None = None
    cache_salt: str | None = None

    @property
    def alternatives(self) -> int | None:
        return (
            {True: 0, False: None}[self.logprobs]
            if isinstance(self.logprobs, bool)
            else self.logprobs
        )

    def options(self, served: Served) -> Json:
        options: Json = self.constraint()
        if self.grammar:
            kind, value = self.grammar.type, self.grammar.value
            if kind == "json_schema" and isinstance(value, dict):
                value = value.get("schema", value)
            if options or value is None:
                raise RequestError("grammar needs a value, and no other constraint beside it.")
            options = {"regex" if kind == "regex" else "json_schema": value}
        return options | {"logits_processors": served.processors(self.logits_processors or ())}


@dataclass
class Call:
    served: Served
    behaviour: Behaviour
    content: str | Json | list[Any]  # text, unless the client said that it is JSON
    seed: int | None
    api_key: str = ""
    requests: list[Request] = field(default_factory=list)
    streams: bool = False  # whether the client gets each part as it is made

    def json(self) -> Json:
        """Clients often send JSON without saying so."""
        content = parse_json(self.content) if isinstance(self.content, str) else self.content
        if not isinstance(content, dict):
            raise PayloadError(f"The {self.behaviour.handler} handler takes a JSON object.")
        self.content = content
        return content

    def with_defaults(self, extras: Extras) -> Json:
        """A request's own constraint replaces the model's, and so do its own processors."""
        own = extras.options(self.served)
        options = Extras.model_validate(self.behaviour.defaults).options(self.served)
        if len(own) > 1:
            options = own | {"logits_processors": options["logits_processors"]}
        if extras.logits_processors is not None:
            options["logits_processors"] = own["logits_processors"]
        return options

    def tokens(self, prompt: Any, last: int | None = None) -> list[int]:
        return self.served.runner.prompts.encode(prompt, to_read=True, last=last)

    def add(self, tokens: list[int], extras: Extras, **options: object) -> None:
        """Checks a prompt, and has it wait for `pieces`."""
        check_choices(len(self.requests) + 1)
        seed = None if self.seed is None else self.seed + len(self.requests)
        # Beside `inputs` too, since a salt that went unseen would share what is private.
        beside = self.content.get("cache_salt") if isinstance(self.content, dict) else None
        asked = {
            "seed": seed,
            "logprobs": extras.alternatives,
            "cache_salt": extras.cache_salt or beside,
        }
        chosen = _PLAIN | asked | self.with_defaults(extras)
        given = {name: value for name, value in options.items() if value is not None}
        self.requests.append(
            self.served.runner.intake.request(tokens, chosen | given, self.api_key)
        )

    def pieces(self) -> AsyncGenerator[tuple[int, Completion]]:
        return self.served.runner.pieces_async(self.requests, streams=self.streams)

    async def answers(self) -> list[Completion]:
        return await self.served.runner.complete_async(self.requests)


Handler = Callable[[Call], Answer]


def parse_json(text: str | bytes) -> Any:
    try:
        check_json(text.encode(errors="replace") if isinstance(text, str) else text)
        return json.loads(text)
    except RequestError as error:
        raise PayloadError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"The body is not valid JSON: {error}.") from None


def parsed(model: type[Body], content: object) -> Body:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise PayloadError(str(first_problem(error.errors()))) from None


def room_within(max_length: int, prompt: Sequence[int], least: int = 1) -> int:
    """How many new tokens a limit on the whole sequence leaves."""
    if len(prompt) + least > max_length:
        raise RequestError(
            f"The prompt has {len(prompt)} tokens, but max_length is {max_length}, the answer "
            "included. Shorten the prompt, or raise max_length.",
            fault=Fault.TOO_LONG,
        )
    return max_length - len(prompt)


def logprobs_of(piece: Completion) -> Json:
    """The field to add to a reply, if they were asked for."""

    def entry(token: TokenLogprob) -> Json:
        return {"id": token.token_id, "text": token.token, "logprob": finite_logprob(token)}

    if piece.logprobs is None:
        return {}
    return {"logprobs": [entry(each) | {"top": [*map(entry, each.top)]} for each in piece.logprobs]}
