"""Request bodies. Ranges are checked behind the adapter, where every protocol shares them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from headstart.cache.addresses import Tenant
from headstart.engine.prompts import Prompt
from headstart.errors import RequestError
from headstart.sampling.params import Alternatives, SamplingParams
from headstart.server.formats import Constrained
from headstart.text.conversation import Conversation, Tool, ToolChoice
from headstart.validation import Items

# Fields that would change the answer but are not implemented, each with the values that ask for
# nothing. Ignoring one would silently answer a different question. Other unknown fields pass.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "bad_words": ([],),
    "use_beam_search": (False,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template": (),
    "documents": ([],),
    "truncation_side": ("left",),
    "structural_tag": (),
    "return_token_ids": (False,),
    "echo": (False,),  # in a chat
    "tools": ([],),  # outside one
    "max_completion_tokens": (),
    "top_logprobs": (0,),
    "add_special_tokens": (),  # where nothing is generated
    "truncate_prompt_tokens": (),
    "choices": (),  # the library's names, which here belong in structured_outputs
    "grammar": (),
    "json_schema": (),
    "regex": (),
}


def _false_as_none(value: object) -> object:
    return None if value is False else value


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported here. Leave it out.", name)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Constrained, Body):
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    best_of: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    return_timings: bool | None = None

    # These go to the engine under their own names.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=2**14)] | None = None
    allowed_token_ids: Items[int] | None = None
    logits_processors: Items[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None

    def options(self) -> dict[str, object]:
        self.refuse_unsupported()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported here. Leave it out.", "best_of")
        shared = GenerationBody.model_fields.keys() & SamplingParams.model_fields.keys()
        options = {name: getattr(self, name) for name in shared}
        return options | self.constraint() | {"stop": self.stop or None}


class CompletionBody(GenerationBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: Annotated[Alternatives | None, BeforeValidator(_false_as_none)] = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def options(self) -> dict[str, object]:
        options = super().options()
        if self.echo and self.logprobs is not None:
            options["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        max_tokens = 16 if self.max_tokens is None else self.max_tokens
        return options | {"max_tokens": max_tokens, "logprobs": self.logprobs}


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # a template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] | None = None


class _Templating(BaseModel):
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        return Conversation.take_from(dict(self), [message.model_dump() for message in messages])


class ChatBody(GenerationBody, _Templating):
    messages: Items[ChatMessage]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def prompts(self) -> list[Any]:
        return [self.conversation(self.messages)]

    def options(self) -> dict[str, object]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs set to true.", "top_logprobs")
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class PromptBody(Body, _Templating):
    """For the routes that take one prompt of any kind."""

    prompt: str | Items[StrictInt] | None = None
    messages: Items[ChatMessage] | None = None

    def source(self) -> Prompt | Conversation:
        self.refuse_unsupported()
        if self.messages is None and self.prompt is not None:
            return self.prompt
        if self.prompt is None and self.messages is not None:
            return self.conversation(self.messages)
        raise RequestError("Give either prompt or messages.", "prompt")


class ReadingBody(PromptBody):
    """For the routes that run that prompt, and generate nothing."""

    cache_salt: str | None = None
    return_timings: bool | None = None

    def tenant(self, api_key: str | None) -> Tenant:
        return Tenant(api_key, self.cache_salt or "")


class PrefillBody(ReadingBody):
    pin_seconds: float | None = None
