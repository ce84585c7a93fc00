"""/v1/logits and /v1/score, which are our own."""

import asyncio
import base64
import io
import math
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from headstart.engine.readings import LogitsReading, scoring
from headstart.errors import RequestError
from headstart.server.openai.bodies import PromptBody
from headstart.server.openai.choices import Json
from headstart.server.openai.models import with_room
from headstart.server.openai.replies import json_response, usage
from headstart.server.responses import Deferred
from headstart.server.served import Served

router = APIRouter(prefix="/v1")

Encoding = Literal["float", "base64", "npy"]

# A reply is built in memory. As text, a number takes about twenty times its four bytes on the way.
_MOST_NUMBERS: dict[Encoding, int] = {"float": 2**21, "base64": 2**26, "npy": 2**26}


class LogitsBody(PromptBody):
    positions: Literal["last", "all"] | list[StrictInt] | None = None
    token_ids: Annotated[list[StrictInt], Field(min_length=1)] | None = None
    top: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Encoding | None = None

    @property
    def encoding(self) -> Encoding:
        return self.encoding_format or ("float" if self.token_ids or self.top else "base64")


class ScoreBody(PromptBody):
    continuations: Annotated[list[str | list[StrictInt]], Field(min_length=1, max_length=1024)]


@router.post("/logits")
async def logits(request: Request, body: LogitsBody) -> Response:
    served = with_room(request, body.model)
    runner = served.runner
    reading = await runner.prepare(lambda: _plan(served, body))

    async def reply() -> Response:
        (answer,) = await runner.complete_async(reading.start())
        return await asyncio.to_thread(_encode, served, body, reading, answer.cached_tokens)

    return Deferred(reply)


@router.post("/score")
async def score(request: Request, body: ScoreBody) -> Response:
    served = with_room(request, body.model)
    runner = served.runner
    scores = await runner.prepare(lambda: scoring(runner.intake, body.source(), body.continuations))

    async def reply() -> Response:
        first, *_ = await runner.complete_async(scores.requests)
        data = [
            {
                "index": index,
                "logprob": total,
                "token_ids": [entry.token_id for entry in entries],
                "token_logprobs": [entry.logprob for entry in entries],
            }
            for index, (total, entries) in enumerate(
                zip(scores.totals(), scores.entries, strict=True)
            )
        ]
        read = scores.prompt_tokens + sum(map(len, scores.entries))
        header: Json = {"object": "list", "model": served.name}
        return json_response(header | {"data": data, "usage": usage(read, first.cached_tokens)})

    return Deferred(reply)


def _plan(served: Served, body: LogitsBody) -> LogitsReading:
    if body.top and body.encoding == "npy":
        raise RequestError("A .npy file has no room for top's ids. Use float or base64.", "top")
    named = {None: [-1], "last": [-1], "all": None}
    positions = body.positions if isinstance(body.positions, list) else named[body.positions]
    prompts = served.runner.prompts
    reading = LogitsReading(prompts, body.source(), positions, body.token_ids, body.top)
    most = _MOST_NUMBERS["float" if body.top else body.encoding]  # top's ids are always text
    if math.prod(reading.shape) > most:
        rows, columns = reading.shape
        raise RequestError(
            f"{rows} positions of {columns} logits are more than the {most} that this reply can "
            "hold. Ask for fewer positions at a time, or narrow them with token_ids or top.",
            "positions",
        )
    return reading


def _encode(served: Served, body: LogitsBody, reading: LogitsReading, cached: int) -> Response:
    logits = reading.logits.astype("<f4", copy=False)
    if body.encoding == "npy":
        file = io.BytesIO()
        np.save(file, logits)
        return Response(file.getbuffer(), media_type="application/octet-stream")
    values = (
        base64.b64encode(logits.data).decode() if body.encoding == "base64" else logits.tolist()
    )
    return json_response(
        {
            "object": "logits",
            "model": served.name,
            "prompt_token_ids": reading.tokens,
            "positions": reading.positions,
            "shape": reading.shape,
            "token_ids": reading.top_ids.tolist() if body.top else body.token_ids,
            "encoding_format": body.encoding,
            "logits": values,
            "usage": usage(len(reading.tokens), cached),
        }
    )
