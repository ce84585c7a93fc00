"""/v1/models, /v1/completions and /v1/chat/completions."""

from functools import partial

from fastapi import APIRouter, Request, Response

from headstart.server.middleware.tenants import api_key
from headstart.server.protocols.json_route import JsonRoute
from headstart.server.protocols.openai.bodies import ChatBody, CompletionBody
from headstart.server.protocols.openai.choices import Json
from headstart.server.protocols.openai.models import admit, find_model
from headstart.server.protocols.openai.replies import Reply
from headstart.server.protocols.responses import Deferred, EventStream
from headstart.server.protocols.slices import json_response
from headstart.server.served_model import ServedModel

router = APIRouter(prefix="/v1", route_class=JsonRoute)


@router.get("/models")
async def list_models(request: Request) -> Json:
    models = (
        [find_model(request, None)]
        if "model" in request.scope
        else request.app.state.registry.defaults
    )
    return {"object": "list", "data": [_card(served) for served in models]}


@router.get("/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Json:
    return _card(find_model(request, name))


@router.post("/completions")
async def complete(request: Request, body: CompletionBody) -> Response:
    return Deferred(partial(_respond, request, body))


@router.post("/chat/completions")
async def chat(request: Request, body: ChatBody) -> Response:
    return Deferred(partial(_respond, request, body))


async def _respond(request: Request, body: CompletionBody | ChatBody) -> Response:
    served, reservation = admit(request, body.model, body.num_outputs)
    reply = await served.client.prepare(lambda: Reply(served, body, api_key(request.scope)))
    reservation.confirm(reply.requests)
    if body.stream:
        return EventStream(reply.events(reservation.observe))
    return await json_response(await reply.whole(reservation.observe), reservation)


def _card(served: ServedModel) -> Json:
    card: Json = {
        "id": served.name,
        "object": "model",
        "created": int(served.created),
        "owned_by": "headstart",
        "max_model_len": served.client.context,
        "kind": served.client.kind,
    }
    if served.client.kind == "generate" and (
        skim := served.client.input_processor.skimming.default_budget
    ):
        card["skim"] = skim
    if served.deployment.behaviour:  # KServe asks for readiness at the same path
        card |= {"name": served.name, "ready": served.client.healthy}
    return card
