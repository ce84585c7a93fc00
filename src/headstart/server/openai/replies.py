"""Wraps the pieces of one HTTP request's answers as a JSON reply or a stream of events."""

import logging
import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from fastapi import Response
from pydantic_core import to_json

from headstart.engine.completion import Completion, join
from headstart.errors import HeadstartError
from headstart.server.openai.choices import Json, Wording
from headstart.server.openai.errors import describe

logger = logging.getLogger(__name__)

Pieces = AsyncGenerator[tuple[int, Completion]]


class Reply:
    def __init__(self, wording: Wording, model_name: str, pieces: Pieces) -> None:
        self._wording, self._pieces = wording, pieces
        self._header: Json = {
            "id": f"{wording.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._received: dict[int, list[Completion]] = {}

    async def whole(self) -> Response:
        async with aclosing(self._pieces):
            async for index, piece in self._pieces:
                self._received.setdefault(index, []).append(piece)
        answers = {index: join(pieces) for index, pieces in sorted(self._received.items())}
        body = self._header | {
            "object": self._wording.whole_object,
            "choices": [_choice(i, a, self._wording.whole(a)) for i, a in answers.items()],
            "usage": _usage(answers.values()),
        }
        return Response(to_json(body), media_type="application/json")

    async def events(self, *, include_usage: bool) -> AsyncGenerator[bytes]:
        header = self._header | {"object": self._wording.piece_object}
        if include_usage:
            header["usage"] = None
        try:
            async with aclosing(self._pieces):
                async for index, piece in self._pieces:
                    first = index not in self._received
                    self._received.setdefault(index, []).append(piece)
                    if first or piece.text or piece.logprobs or piece.finish_reason:
                        choice = _choice(index, piece, self._wording.piece(piece, first))
                        yield _event(header | {"choices": [choice]})
            if include_usage:
                usage = _usage(map(join, self._received.values()))
                yield _event(header | {"choices": [], "usage": usage})
        except Exception as error:  # too late for a status
            if not isinstance(error, HeadstartError):
                logger.exception("A stream failed")
            yield _event(describe(error)[1])
        yield b"data: [DONE]\n\n"


def _choice(index: int, answer: Completion, content: Json) -> Json:
    return {"index": index, **content, "finish_reason": answer.finish_reason}


def _usage(answers: Iterable[Completion]) -> Json:
    counts = [(a.prompt_tokens, len(a.token_ids), a.cached_tokens) for a in answers]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
