"""DJL Serving's large-model inference (LMI) schema, and its likeness to TGI's."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from headstart.engine.completion import Completion, join
from headstart.sampling.logprobs import TokenLogprob, finite_logprob
from headstart.sampling.params import Alternatives
from headstart.server.handlers.base import (
    EVENTS,
    JSON,
    JSON_LINES,
    Answer,
    Call,
    Extras,
    Json,
    PayloadError,
    parsed,
)
from headstart.server.handlers.openai import openai
from headstart.validation import Items

_FRAMINGS = {"json": JSON, "jsonlines": JSON_LINES, "sse": EVENTS}
_SAMPLING = {"temperature", "top_k", "top_p"}
_FAILED: Json = {
    "token": {"id": -1, "text": "", "log_prob": -1, "special_token": True},
    "generated_text": "",
    "details": {"finish_reason": "error"},
}


class _Parameters(Extras):
    max_new_tokens: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    do_sample: bool | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: Alternatives | None = None

    # These go to the engine under the names that they have here.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Items[str] | None = Field(
        default=None, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    ignore_eos: bool | None = Field(
        default=None, validation_alias=AliasChoices("ignore_eos_token", "ignore_eos")
    )
    truncate_prompt_tokens: int | None = Field(default=None, validation_alias="truncate")


_PASSED_ON = {
    *_SAMPLING,
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop",
    "ignore_eos",
    "truncate_prompt_tokens",
}


class _Body(BaseModel):
    inputs: str | Items[str]
    parameters: _Parameters | None = None
    stream: bool | None = None


def lmi(call: Call) -> Answer:
    behaviour, content = call.behaviour, call.json()
    streamed = EVENTS if behaviour.tgi_compat or behaviour.output_formatter == "sse" else JSON_LINES
    if "inputs" not in content and ("messages" in content or "prompt" in content):
        return openai(call, streamed)
    body = parsed(_Body, content)
    # A configured formatter decides for every request, whatever it asks.
    framing = _FRAMINGS.get(behaviour.output_formatter or "", streamed if body.stream else JSON)
    if isinstance(body.inputs, list) and framing.streams and len(body.inputs) != 1:
        raise PayloadError(
            "A stream takes one prompt in inputs. Send each in a request of its own."
        )
    exchange = _Exchange(call, body)
    return Answer(exchange.stream() if framing.streams else exchange.whole(), framing, _FAILED)


class _Exchange:
    def __init__(self, call: Call, body: _Body) -> None:
        self._call, self._tokenizer = call, call.served.runner.prompts.tokenizer
        self._parameters = parameters = body.parameters or _Parameters()
        self._inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        self._is_async = call.behaviour.handler == "lmi-async"
        self._like_tgi = call.behaviour.tgi_compat or self._is_async
        self._listed = call.behaviour.tgi_compat or isinstance(body.inputs, list)
        self._alternatives = parameters.top_n_tokens or parameters.alternatives
        wanted = call.behaviour.tgi_compat if parameters.details is None else parameters.details
        self._detailed = (
            wanted or parameters.decoder_input_details or self._alternatives is not None
        )

        options = parameters.model_dump(include=_PASSED_ON, exclude_none=True)
        if parameters.do_sample is False:
            options["temperature"] = 0
        elif parameters.do_sample or self._is_async or _SAMPLING & options.keys():
            options.setdefault("temperature", 1)
        options["prompt_logprobs"] = 0 if parameters.decoder_input_details else None
        for prompt in self._inputs:
            call.add(
                call.tokens(prompt, last=options.get("truncate_prompt_tokens")),
                parameters,
                max_tokens=parameters.max_new_tokens or 30,
                logprobs=self._alternatives or 0,
                **options,
            )

    async def whole(self) -> AsyncGenerator[Json | list[Json]]:
        answers: list[list[Completion]] = [[] for _ in self._inputs]
        async with aclosing(self._call.pieces()) as pieces:
            async for index, piece in pieces:
                answers[index].append(piece)
        replies = [
            self._ending(index, each, with_tokens=True) for index, each in enumerate(answers)
        ]
        yield replies if self._listed else replies[0]

    async def stream(self) -> AsyncGenerator[Json]:
        so_far = []
        blank = {"index": 0, "generated_text": None, "details": None} if self._like_tgi else {}
        async with aclosing(self._call.pieces()) as pieces:
            async for _, piece in pieces:
                so_far.append(piece)
                line: Json = {"token": self._token_of(piece), **blank}
                if self._alternatives:
                    line["top_tokens"] = self._top_of(piece)
                yield (
                    line | self._ending(0, so_far, with_tokens=False)
                    if piece.finish_reason
                    else line
                )

    def _ending(self, index: int, pieces: list[Completion], *, with_tokens: bool) -> Json:
        answer, prompt = join(pieces), self._inputs[index]
        reply: Json = {
            "generated_text": prompt + answer.text
            if self._parameters.return_full_text
            else answer.text
        }
        if not self._detailed:
            return reply
        by_string = self._parameters.stop and answer.token_ids[-1] not in self._tokenizer.end_tokens
        stop = "stop_sequence" if by_string else "eos_token"
        details: Json = {
            "finish_reason": "length" if answer.finish_reason == "length" else stop,
            "generated_tokens": len(answer.token_ids),
            "inputs": prompt,
        }
        if self._like_tgi:
            details |= {"seed": self._parameters.seed, "input_length": answer.prompt_tokens}
        if answer.prompt_logprobs:
            first = self._call.requests[index].tokens[0]  # which nothing predicts
            details["prefill"] = [
                self._token(first, None),
                *map(self._scored, filter(None, answer.prompt_logprobs)),
            ]
        if with_tokens:
            details["tokens"] = [self._token_of(piece) for piece in pieces]
            if self._like_tgi:
                details.setdefault("prefill", [])
            if self._alternatives:
                details["top_tokens"] = [self._top_of(piece) for piece in pieces]
        return reply | {"details": details}

    def _token_of(self, piece: Completion) -> Json:
        """With the text that it adds, so that a client can join a stream's tokens."""
        assert piece.logprobs
        return self._scored(piece.logprobs[0]) | {"text": piece.text}

    def _top_of(self, piece: Completion) -> list[Json]:
        return [self._scored(other) for entry in piece.logprobs or () for other in entry.top]

    def _scored(self, entry: TokenLogprob) -> Json:
        return self._token(entry.token_id, finite_logprob(entry))

    def _token(self, token_id: int, logprob: float | None) -> Json:
        token: Json = {
            "id": token_id,
            "text": self._tokenizer.spell(token_id).decode(errors="replace"),
        }
        if self._like_tgi:
            return token | {"logprob": logprob, "special": self._tokenizer.is_special(token_id)}
        return token | {"log_prob": logprob}
