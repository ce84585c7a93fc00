"""Request bodies. Ranges are checked behind the adapter, where every protocol shares them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from headstart.errors import RequestError

# Fields that would change the answer but are not implemented, each with the values that ask for
# nothing. Ignoring one would silently answer a different question. Other unknown fields pass.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "use_beam_search": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "cache_salt": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def options(self) -> dict[str, object]:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported. Leave it out.", name)
        shared = ("max_tokens", "temperature", "top_k", "top_p", "seed", "ignore_eos")
        return {name: getattr(self, name) for name in shared} | {"stop": self.stop or None}


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: Literal[True] | None = None  # for the opposite, send token ids

    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def options(self) -> dict[str, object]:
        max_tokens = 16 if self.max_tokens is None else self.max_tokens
        return super().options() | {"max_tokens": max_tokens, "logprobs": self.logprobs}


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # a template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class ChatBody(Body):
    messages: list[ChatMessage]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    add_special_tokens: Literal[False] | None = None  # the template writes them
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def options(self) -> dict[str, object]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs set to true.", "top_logprobs")
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
