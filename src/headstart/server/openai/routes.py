"""/v1/models, /v1/completions and /v1/chat/completions."""

import time

from fastapi import APIRouter, Response

from headstart.engine.request import Request
from headstart.errors import RequestError
from headstart.server.openai.bodies import ChatBody, CompletionBody, GenerationBody
from headstart.server.openai.choices import ChatWording, Json, TextWording, Wording
from headstart.server.openai.replies import Reply
from headstart.server.responses import Deferred, EventStream
from headstart.server.served import Served


def create_router(served: Served) -> APIRouter:
    router, runner = APIRouter(prefix="/v1"), served.runner
    card: Json = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headstart",
        "max_model_len": runner.prompts.context,
    }

    def requests_for(body: CompletionBody | ChatBody) -> list[Request]:
        served.check_name(body.model)
        options = body.options()
        options["logits_processors"] = served.processors(body.logits_processors or ())
        try:
            samples = [runner.intake.samples(p, options, body.n or 1) for p in body.prompts()]
        except RequestError as error:
            error.param = body.field_for(error.param)
            raise
        return [request for each in samples for request in each]

    def respond(body: GenerationBody, wording: Wording, requests: list[Request]) -> Response:
        reply = Reply(served, wording, requests, body.n or 1)
        if not body.stream:
            return Deferred(reply.whole)
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(reply.events(include_usage=include_usage))

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        served.check_name(name)
        return card

    @router.post("/completions")
    async def complete(body: CompletionBody) -> Response:
        def prepare() -> tuple[Wording, list[Request]]:
            requests, n, echoes = requests_for(body), body.n or 1, []
            if body.echo:
                for prompt, request in zip(body.prompts(), requests[::n], strict=True):
                    echoes += [runner.prompts.echo(prompt, request.tokens)] * n
            return TextWording(echoes, body.logprobs, body.prompt_logprobs), requests

        return respond(body, *await runner.prepare(prepare))

    @router.post("/chat/completions")
    async def chat(body: ChatBody) -> Response:
        requests = await runner.prepare(lambda: requests_for(body))
        return respond(body, ChatWording(body.prompt_logprobs, may_call=bool(body.tools)), requests)

    return router
