"""OpenAI's bodies, posted to the old servers' own routes."""

from collections.abc import AsyncGenerator

from headstart.server.handlers.base import EVENTS, JSON, Answer, Call, Extras, Framing, Json, parsed
from headstart.server.openai.bodies import ChatBody, CompletionBody
from headstart.server.openai.replies import Reply


def openai(call: Call, streamed: Framing = EVENTS) -> Answer:
    content, defaults = call.json(), dict(call.behaviour.defaults)
    if parsed(Extras, content).constraint() or content.get("tools"):
        defaults = {"logits_processors": defaults.get("logits_processors")}
    content = defaults | content
    body = parsed(ChatBody, content) if "messages" in content else parsed(CompletionBody, content)
    reply = Reply(call.served, body, call.api_key)
    call.requests += reply.requests

    async def whole() -> AsyncGenerator[Json]:
        yield await reply.whole()

    return Answer(reply.chunks(), streamed) if body.stream else Answer(whole(), JSON)
