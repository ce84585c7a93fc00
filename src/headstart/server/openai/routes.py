"""/v1/models, /v1/completions and /v1/chat/completions."""

import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

from headstart.engine.intake import Conversation, Prompt
from headstart.errors import Fault, RequestError
from headstart.llm import AsyncLLM
from headstart.server.openai.bodies import Body, ChatBody, CompletionBody
from headstart.server.openai.choices import CHAT, TEXT, Json, Wording
from headstart.server.openai.replies import Reply
from headstart.server.responses import Deferred, EventStream


def create_router(llm: AsyncLLM, model_name: str) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card: Json = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headstart",
        "max_model_len": llm.context,
    }

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            raise RequestError(
                f"The model {name!r} is not served here. Ask for {model_name!r}.",
                "model",
                Fault.UNKNOWN_MODEL,
            )

    async def answer(
        body: Body, prompts: Sequence[Prompt | Conversation], wording: Wording
    ) -> Response:
        reply = Reply(wording, model_name, llm.run(await llm.prepare(prompts, body.options())))
        if not body.stream:
            return Deferred(reply.whole)
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(reply.events(include_usage=include_usage))

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        check_model(name)
        return card

    @router.post("/completions")
    async def complete(body: CompletionBody) -> Response:
        check_model(body.model)
        return await answer(body, body.prompts(), TEXT)

    @router.post("/chat/completions")
    async def chat(body: ChatBody) -> Response:
        check_model(body.model)
        messages = [message.model_dump() for message in body.messages]
        return await answer(body, [Conversation(messages)], CHAT)

    return router
