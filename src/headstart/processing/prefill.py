"""Prefills a prompt that is expected soon, only to have it cached."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from headstart.cache.hashes import Tenant
from headstart.engine.request import Request
from headstart.errors import RequestError
from headstart.processing.input_processor import InputProcessor
from headstart.processing.logits import RowsTask
from headstart.processing.renderer import Prompt, as_conversation
from headstart.sampling.params import Logits
from headstart.text.conversation import Conversation
from headstart.validation import checked


class _Options(BaseModel):
    pin_seconds: Annotated[float, Field(ge=0, le=7 * 24 * 3600, strict=True)] | None = None


class PrefillTask(RowsTask):
    """Computes a whole prompt, and keeps none of its logits."""

    def reduce(self, position: int, logits: Logits) -> None:
        return None


def prefill_request(
    processor: InputProcessor,
    prompt: Prompt | Conversation,
    tenant: Tenant,
    pin_seconds: float | None = None,
) -> Request:
    checked(_Options, {"pin_seconds": pin_seconds})
    if not processor.prefix_cache:
        raise RequestError(
            "Prefilling in advance needs the prefix cache. Turn that on, and h2o off."
        )
    conversation, renderer = as_conversation(prompt), processor.renderer
    tokens = renderer.encode(_left_open(conversation) if conversation else prompt, must_fit=True)
    renderer.check_fit(tokens)
    task = PrefillTask([len(tokens) - 1])
    return Request(tokens, task, tenant, background=True, pin_seconds=pin_seconds)


def _left_open(conversation: Conversation) -> Conversation:
    """The conversation without its ending, since the user's next words are still to come.

    They will go at the end of a last message from the user, or else into a new one.
    """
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
