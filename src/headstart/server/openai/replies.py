"""Wraps the pieces of one HTTP request's answers as a JSON reply or a stream of events."""

import logging
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import Response
from pydantic_core import to_json

from headstart.engine.completion import Completion, join
from headstart.engine.request import Request
from headstart.errors import HeadstartError
from headstart.server.openai.choices import Json, Wording
from headstart.server.openai.errors import describe
from headstart.server.served import Served

logger = logging.getLogger(__name__)


class Reply:
    """`requests` has `n` for each prompt, in order."""

    def __init__(
        self, served: Served, wording: Wording, requests: Sequence[Request], n: int
    ) -> None:
        self._runner, self._wording, self._requests, self._n = served.runner, wording, requests, n
        self._header: Json = {
            "id": f"{wording.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
        }

    async def whole(self) -> Response:
        wording, answers = self._wording, await self._runner.complete_async(self._requests)
        body = self._header | {
            "object": wording.whole_object,
            "choices": [{"index": i} | wording.whole(i, a) for i, a in enumerate(answers)],
            "usage": self._usage(answers),
        }
        return json_response(body | wording.beside_choices(answers[0]))

    async def events(self, *, include_usage: bool) -> AsyncGenerator[bytes]:
        wording, header = self._wording, self._header | {"object": self._wording.piece_object}
        if include_usage:
            header["usage"] = None
        received: list[list[Completion]] = [[] for _ in self._requests]
        try:
            async with aclosing(self._runner.pieces_async(self._requests)) as pieces:
                async for index, piece in pieces:
                    first = not received[index]
                    received[index].append(piece)
                    news = piece.text or piece.tool_calls or piece.logprobs or piece.finish_reason
                    beside = wording.beside_choices(piece)
                    for chunk in wording.chunks(index, piece, first) if first or news else ():
                        yield _event(header | {"choices": [{"index": index} | chunk]} | beside)
                        beside = {}
            if include_usage:
                yield _event(header | {"choices": [], "usage": self._usage([*map(join, received)])})
        except Exception as error:  # too late for a status
            if not isinstance(error, HeadstartError):
                logger.exception("A stream failed")
            yield _event(describe(error)[1])
        yield b"data: [DONE]\n\n"

    def _usage(self, answers: Sequence[Completion]) -> Json:
        prompts = answers[:: self._n]
        return usage(
            sum(answer.prompt_tokens for answer in prompts),
            sum(answer.cached_tokens for answer in prompts),
            sum(len(answer.token_ids) for answer in answers),
        )


def usage(prompt: int, cached: int, completion: int = 0) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def json_response(body: Json) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), media_type="application/json")


def _event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
