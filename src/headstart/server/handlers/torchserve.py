"""The handlers of TorchServe's large-model examples."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import PositiveInt

from headstart.errors import RequestError
from headstart.server.handlers.base import (
    CHUNKS,
    RAW,
    Answer,
    Call,
    Extras,
    Json,
    PayloadError,
    logprobs_of,
    parsed,
    room_within,
)
from headstart.text.conversation import Conversation


class _Prompt(Extras):
    prompt: str
    max_new_tokens: PositiveInt | None = None


class _Dialog(Extras):
    mode: Literal["text_completion", "chat"] = "text_completion"
    prompt: str | None = None
    dialog: list[Any] | None = None
    max_new_tokens: PositiveInt | None = None


def text(call: Call) -> Answer:
    """Raw text in; the prompt and then each token's text out. max_length counts new tokens."""
    body = _raw_or_prompt(call)
    tokens = call.tokens(body.prompt.strip())
    limit = call.behaviour.max_new_tokens or call.behaviour.max_length or 50
    call.add(tokens, body, max_tokens=min(limit, body.max_new_tokens or limit))
    return Answer(
        _echo_then_texts(call, _plain(call, tokens), as_json=body.alternatives is not None), CHUNKS
    )


def text_json(call: Call) -> Answer:
    body = parsed(_Prompt, call.json())
    tokens = call.tokens(body.prompt)
    limit = call.behaviour.max_new_tokens or 50
    if call.behaviour.max_length:
        limit = min(limit, room_within(call.behaviour.max_length, tokens))
    call.add(tokens, body, max_tokens=min(limit, body.max_new_tokens or limit))
    return Answer(_echo_then_texts(call, _plain(call, tokens), as_json=True), CHUNKS)


def opt(call: Call) -> Answer:
    """Raw text in, and the whole sequence out."""
    body = _raw_or_prompt(call)
    tokens = call.tokens(body.prompt)
    if call.behaviour.max_new_tokens:  # as in the examples that run on transformers
        call.add(tokens, body, max_tokens=call.behaviour.max_new_tokens)
    else:  # as Neuron's own loop samples
        room = room_within(call.behaviour.max_length or 50, tokens)
        call.add(tokens, body, max_tokens=room, temperature=1, top_k=50)
    echo = _plain(call, tokens)

    async def whole() -> AsyncGenerator[str | Json]:
        (answer,) = await call.answers()
        logprobs = logprobs_of(answer)
        yield {"text": echo + answer.text} | logprobs if logprobs else echo + answer.text

    return Answer(whole(), RAW)


def neuron_batching(call: Call) -> Answer:
    body = parsed(_Prompt, call.json())
    tokens = call.tokens(body.prompt.strip())
    wanted = body.max_new_tokens or call.behaviour.max_new_tokens or 25
    call.add(
        tokens, body, max_tokens=min(wanted, room_within(call.behaviour.max_length or 100, tokens))
    )
    return Answer(_steps(call, "tokens", _plain(call, tokens)), CHUNKS)


def llama(call: Call) -> Answer:
    body, behaviour = parsed(_Dialog, call.json()), call.behaviour
    field, prompt = ("dialog", body.dialog) if body.mode == "chat" else ("prompt", body.prompt)
    if prompt is None:
        raise PayloadError(f"The mode {body.mode} needs the field {field}.")
    try:
        # As ids, so that a reply keeps the space before its first word.
        tokens = call.tokens(Conversation(messages=prompt) if body.mode == "chat" else prompt)
    except RequestError as error:
        raise PayloadError(str(error)) from None
    limit = behaviour.max_new_tokens or 50
    call.add(
        tokens,
        body,
        max_tokens=min(limit, body.max_new_tokens or limit),
        temperature=behaviour.temperature,
        top_p=behaviour.top_p,
    )
    return Answer(_steps(call, "ids"), CHUNKS)


def _raw_or_prompt(call: Call) -> _Prompt:
    return (
        _Prompt(prompt=call.content)
        if isinstance(call.content, str)
        else parsed(_Prompt, call.json())
    )


def _plain(call: Call, tokens: list[int]) -> str:
    tokenizer = call.served.runner.prompts.tokenizer
    return tokenizer.decode(token for token in tokens if not tokenizer.is_special(token))


async def _echo_then_texts(call: Call, echo: str, *, as_json: bool) -> AsyncGenerator[str | Json]:
    yield {"text": echo} if as_json else echo
    async with aclosing(call.pieces()) as pieces:
        async for _, piece in pieces:
            if piece.text or piece.logprobs:
                yield {"text": piece.text} | logprobs_of(piece) if as_json else piece.text


async def _steps(call: Call, ids_field: str, echo: str = "") -> AsyncGenerator[Json]:
    async with aclosing(call.pieces()) as pieces:
        async for _, piece in pieces:
            yield {"text": echo + piece.text, ids_field: piece.token_ids} | logprobs_of(piece)
            echo = ""
