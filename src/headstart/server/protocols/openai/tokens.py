"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them. llama.cpp's bodies work too."""

from functools import cache

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt
from starlette.concurrency import run_in_threadpool

from headstart.errors import RequestError
from headstart.processing.renderer import Renderer
from headstart.server import estimates
from headstart.server.ledger import reservation_of
from headstart.server.protocols.json_route import JsonRoute
from headstart.server.protocols.openai.bodies import Body, PromptBody
from headstart.server.protocols.openai.choices import Json
from headstart.server.protocols.openai.models import find_model
from headstart.server.protocols.responses import Deferred
from headstart.server.protocols.slices import json_response
from headstart.validation import Items

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(PromptBody):
    irrelevant = PromptBody.irrelevant | {"cache_salt"}

    add_special_tokens: bool | None = None
    content: str | None = None  # llama.cpp's prompt, which gets no start token unless asked
    with_pieces: bool | None = None


class DetokenizeBody(Body):
    irrelevant = TokenizeBody.irrelevant

    tokens: Items[StrictInt]
    skip_special_tokens: bool | None = None


@router.post("/tokenize", response_model=Json)
async def tokenize(request: Request, body: TokenizeBody) -> Response:
    renderer = find_model(request, body.model).client.renderer
    reservation = reservation_of(request.scope)
    reservation.reserve_bytes(estimates.tokenizing_bytes(len(await request.body())))
    reply = await run_in_threadpool(_tokenize, renderer, body)
    return Deferred(lambda: json_response(reply, reservation))


@router.post("/detokenize", response_model=Json)
async def detokenize(request: Request, body: DetokenizeBody) -> Response:
    renderer = find_model(request, body.model).client.renderer
    reservation = reservation_of(request.scope)
    reservation.reserve_bytes(estimates.BYTES_PER_DECODED_TOKEN * len(body.tokens))
    reply = await run_in_threadpool(_detokenize, renderer, body)
    return Deferred(lambda: json_response(reply, reservation))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    renderer = find_model(request, request.query_params.get("model")).client.renderer
    return {**renderer.tokenizer.named_tokens, "chat_template": renderer.template.source}


def _tokenize(renderer: Renderer, body: TokenizeBody) -> Json:
    if body.content is None:
        tokens = renderer.encode(body.source(), add_special_tokens=body.add_special_tokens)
    elif body.prompt is None and body.messages is None:
        tokens = renderer.encode(body.content, add_special_tokens=bool(body.add_special_tokens))
    else:
        raise RequestError("Give one of prompt, messages and content.", "content")
    reply: Json = {"count": len(tokens), "max_model_len": renderer.context, "tokens": tokens}
    if body.with_pieces:  # equal tokens share one dict
        with_piece = cache(lambda token: _with_piece(token, renderer.tokenizer.spell(token)))
        reply["tokens"] = [with_piece(token) for token in tokens]
    return reply


def _detokenize(renderer: Renderer, body: DetokenizeBody) -> Json:
    tokens = renderer.token_ids(body.tokens, "tokens")
    if body.skip_special_tokens:
        tokens = [token for token in tokens if not renderer.tokenizer.is_special(token)]
    return {"prompt": renderer.decode(tokens)}


def _with_piece(token: int, spelling: bytes) -> Json:
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:  # part of a character
        return {"id": token, "piece": list(spelling)}
