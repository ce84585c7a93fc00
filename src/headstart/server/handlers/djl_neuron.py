"""DJL Serving's Neuron handler of 2023."""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import BaseModel, PositiveInt

from headstart.engine.completion import Completion
from headstart.server.guards.limits import check_choices
from headstart.server.handlers.base import (
    JSON,
    JSON_LINES,
    Answer,
    Call,
    Extras,
    Json,
    logprobs_of,
    parsed,
    room_within,
)
from headstart.validation import Items


class _Parameters(Extras):
    max_length: PositiveInt = 50


class _Body(BaseModel):
    inputs: str | Items[str]
    parameters: _Parameters | None = None


def djl_neuron(call: Call) -> Answer:
    body = parsed(_Body, call.json())
    parameters = body.parameters or _Parameters()
    inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    check_choices(len(inputs))
    prompts = [call.tokens(each) for each in inputs]
    # The old handler padded every prompt to the longest, and the padding counted.
    longest = max(prompts, key=len, default=[])
    count = room_within(parameters.max_length, longest, least=0)
    count = max(0, min(count, call.served.runner.prompts.context - len(longest)))
    # Its end token was masked. A constraint, though, has to be able to end.
    least = 0 if len(call.with_defaults(parameters)) > 1 else count
    for tokens in prompts:
        call.add(
            tokens,
            parameters,
            max_tokens=count,
            min_tokens=least,
            temperature=1,
            top_k=50,
            skip_special_tokens=False,
        )
    if call.behaviour.enable_streaming:
        return Answer(_in_lockstep(call), JSON_LINES)

    async def whole() -> AsyncGenerator[list[Json]]:
        decode, answers = call.served.runner.prompts.decode, await call.answers()
        yield [
            {"generated_text": decode(tokens) + answer.text} | logprobs_of(answer)
            for tokens, answer in zip(prompts, answers, strict=True)
        ]

    return Answer(whole(), JSON)


async def _in_lockstep(call: Call) -> AsyncGenerator[Json]:
    """A line holds the next token of every prompt, however unevenly the engine advances them."""
    queues: list[deque[Completion]] = [deque() for _ in call.requests]
    unfinished = set(range(len(queues)))
    async with aclosing(call.pieces()) as pieces:
        async for index, piece in pieces:
            queues[index].append(piece)
            if piece.finish_reason:
                unfinished.remove(index)
            while any(queues) and all(queues[each] for each in unfinished):
                step = [queue.popleft() if queue else None for queue in queues]
                line: Json = {"outputs": [each.text if each else "" for each in step]}
                if piece.logprobs is not None:
                    line["logprobs"] = [
                        logprobs_of(each)["logprobs"] if each else [] for each in step
                    ]
                yield line
