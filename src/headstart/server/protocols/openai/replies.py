"""From a body to its requests, and from their pieces to a JSON reply or a stream of chunks."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import Response
from pydantic_core import to_json

from headstart.client.collector import Observer
from headstart.engine.outputs import Completion, Progress, join
from headstart.engine.request import Request
from headstart.errors import RequestError
from headstart.processing.prompt_lists import map_prompts
from headstart.server.protocols.openai import usage
from headstart.server.protocols.openai.bodies import ChatBody, CompletionBody
from headstart.server.protocols.openai.choices import (
    ChatFormatter,
    CompletionFormatter,
    Formatter,
    Json,
)
from headstart.server.protocols.openai.errors import describe
from headstart.server.protocols.output_limits import check_logprobs, check_num_outputs
from headstart.server.protocols.responses import escape_line_breaks
from headstart.server.served_model import ServedModel


class Reply:
    def __init__(self, served: ServedModel, body: CompletionBody | ChatBody, api_key: str) -> None:
        """Tokenizes and compiles, so it is made off the event loop."""
        self._client, self._body, self._n = served.client, body, body.n or 1
        self.requests = _requests_for(served, body, api_key)  # n for each prompt, in order
        self._formatter = self._formatter_for(body)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._header: Json = {
            "id": f"{self._formatter.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
        }

    async def whole(self, observer: Observer | None) -> Json:
        formatter, answers = (
            self._formatter,
            await self._client.run_async(self.requests, observer=observer),
        )
        body = self._header | {
            "object": formatter.whole_object,
            "choices": [{"index": i} | formatter.whole(i, a) for i, a in enumerate(answers)],
            "usage": self._usage(answers),
        }
        timings = usage.timings(answers, self._body.return_timings)
        return body | formatter.beside_choices(answers[0]) | timings

    async def chunks(self, observer: Observer | None) -> AsyncGenerator[Json]:
        formatter, header = self._formatter, self._header | {"object": self._formatter.piece_object}
        if self._include_usage:
            header["usage"] = None
        received: list[list[Completion]] = [[] for _ in self.requests]
        start, with_progress = time.perf_counter(), bool(self._body.return_progress)
        updates = self._client.stream_async(
            self.requests, with_progress=with_progress, observer=observer
        )
        async with aclosing(updates):
            async for index, piece in updates:
                if isinstance(piece, Progress):
                    progress = usage.prompt_progress(index, piece, time.perf_counter() - start)
                    yield header | {"choices": [], "prompt_progress": progress}
                    continue
                first = not received[index]
                received[index].append(piece)
                news = piece.text or piece.tool_calls or piece.logprobs or piece.finish_reason
                beside = formatter.beside_choices(piece)
                for chunk in formatter.chunks(index, piece, first) if first or news else ():
                    yield header | {"choices": [{"index": index} | chunk]} | beside
                    beside = {}
        closing = usage.timings([each[-1] for each in received], self._body.return_timings)
        if self._include_usage:
            closing["usage"] = self._usage([*map(join, received)])
        if closing:
            yield header | {"choices": []} | closing

    async def events(self, observer: Observer) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self.chunks(observer)) as chunks:
                async for chunk in chunks:
                    yield _event(chunk)
        except Exception as error:  # too late for a status
            yield _event(describe(error)[1])
        yield b"data: [DONE]\n\n"

    def _formatter_for(self, body: CompletionBody | ChatBody) -> Formatter:
        if isinstance(body, ChatBody):
            return ChatFormatter(body.prompt_logprobs, may_call=bool(body.tools))
        echoes = []
        if body.echo:
            for prompt, request in zip(body.prompts(), self.requests[:: self._n], strict=True):
                echoes += [self._client.renderer.echo(prompt, request.prompt_token_ids)] * self._n
        return CompletionFormatter(echoes, body.logprobs, body.prompt_logprobs)

    def _usage(self, answers: Sequence[Completion]) -> Json:
        by_prompt = [answers[first : first + self._n] for first in range(0, len(answers), self._n)]
        return usage.usage(
            sum(siblings[0].prompt_tokens for siblings in by_prompt),
            sum(map(usage.cached_for_all, by_prompt)),
            sum(len(answer.token_ids) for answer in answers),
        )


def _requests_for(
    served: ServedModel, body: CompletionBody | ChatBody, api_key: str
) -> list[Request]:
    options, prompts = body.options(served), body.prompts()
    check_num_outputs(body.num_outputs)
    try:
        processor, indices = served.client.input_processor, range(body.n or 1)
        compiled = processor.compile(options)
        samples = map_prompts(
            lambda prompt: processor.requests(prompt, compiled, indices, api_key), prompts
        )
    except RequestError as error:
        error.param = body.field_for(error.param)
        raise
    requests = [request for each in samples for request in each]
    check_logprobs(requests)
    return requests


def json_response(body: Json) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), media_type="application/json")


def _event(body: Json) -> bytes:
    return b"data: " + escape_line_breaks(to_json(body)) + b"\n\n"
