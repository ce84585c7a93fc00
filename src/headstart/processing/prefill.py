"""Requests that only fill the cache, for a prompt that is expected soon."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from headstart.cache.hashes import Tenant
from headstart.engine.request import Request
from headstart.errors import RequestError
from headstart.processing.input_processor import InputProcessor
from headstart.processing.logits import digesting
from headstart.processing.renderer import Prompt, as_conversation
from headstart.text.conversation import Conversation
from headstart.validation import checked


class _Options(BaseModel):
    pin_seconds: Annotated[float, Field(ge=0, le=7 * 24 * 3600, strict=True)] | None = None


def read_ahead(
    input_processor: InputProcessor,
    prompt: Prompt | Conversation,
    tenant: Tenant,
    pin_seconds: float | None = None,
) -> Request:
    checked(_Options, {"pin_seconds": pin_seconds})
    if not input_processor.prefix_cache:
        raise RequestError("Reading ahead needs the prefix cache. Turn that on, and h2o off.")
    conversation = as_conversation(prompt)
    tokens = input_processor.renderer.encode(
        _left_open(conversation) if conversation else prompt, to_read=True
    )
    input_processor.renderer.check_fit(tokens)
    request = digesting(input_processor, tokens, tenant, [len(tokens) - 1], _ignore, _ignore)
    request.read_ahead, request.pin_seconds = True, pin_seconds
    return request


def _ignore(*_: object) -> None:
    pass


def _left_open(conversation: Conversation) -> Conversation:
    """Up to where the user's typing goes on: in the last message, or in one that follows it."""
    messages = conversation.messages
    is_explicit = conversation.add_generation_prompt is not None
    if is_explicit or conversation.continue_final_message or not isinstance(messages, Sequence):
        return conversation
    match messages[-1:]:
        case [{"role": "user"}]:
            pass
        case [{"role": "system" | "developer" | "assistant"} as last] if not last.get("tool_calls"):
            messages = [*messages, {"role": "user", "content": ""}]
        case _:
            return conversation
    return conversation.model_copy(update={"messages": messages, "continue_final_message": True})
