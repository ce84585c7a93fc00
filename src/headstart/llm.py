"""LLM and AsyncLLM: the library. The two differ only in how they wait."""

import os
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

import numpy as np
from pydantic import BaseModel

from headstart.cache.addresses import Tenant
from headstart.cluster.starting import start_runner
from headstart.deployment.opening import open_deployment
from headstart.engine.completion import Completion
from headstart.engine.prompts import Prompt, as_conversation
from headstart.engine.read_ahead import read_ahead
from headstart.engine.readings import Continuation, LogitsReading, scoring
from headstart.engine.request import Request
from headstart.engine.runner import OnProgress
from headstart.errors import RequestError
from headstart.sampling.params import Logits, SamplingOptions, SamplingParams
from headstart.settings import Settings, SettingsOptions
from headstart.text.conversation import Conversation, Message
from headstart.validation import checked

__all__ = ["LLM", "AsyncLLM"]

Parsed = TypeVar("Parsed", bound=BaseModel)


class TemplateOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class ChatOptions(SamplingOptions, TemplateOptions):
    pass


class _Loaded:
    def __init__(self, model: str | os.PathLike[str], **settings: Unpack[SettingsOptions]) -> None:
        """Load a hub id, a checkpoint, a compiled artifact or a deployment.

        A setting left out comes from HEADSTART_*, a deployment's files, or its default.
        """
        given = Settings.resolve(**settings)
        with open_deployment(os.fspath(model)) as deployment:
            self._runner = start_runner(deployment, given)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._runner.prompts.context

    def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        """The token ids that the model would read for a text or a list of messages."""
        return self._runner.prompts.encode(prompt, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Their text, special tokens included."""
        return self._runner.prompts.decode(token_ids)

    def close(self) -> None:
        """Free the model's memory. Requests that are still running fail with EngineError."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(
        self, prompt: Prompt, options: Mapping[str, object], chat: bool = False
    ) -> Request:
        if not chat and not as_conversation(prompt):
            return self._runner.intake.request(prompt, options)
        rest = dict(options)
        return self._runner.intake.request(Conversation.take_from(rest, prompt), rest)

    def _requests(self, prompts: Any, options: Mapping[str, object]) -> list[Request]:
        return [self._request(p, options) for p in ([prompts] if _is_one(prompts) else prompts)]

    def _read_ahead(
        self, prompt: Prompt, salt: str | None, pin_seconds: float | None, options: TemplateOptions
    ) -> Request:
        rest: dict[str, object] = dict(options)
        source = Conversation.take_from(rest, prompt) if as_conversation(prompt) else prompt
        if unknown := [name for name, value in rest.items() if value is not None]:
            raise RequestError(f"{unknown[0]} is no option here. Leave it out.", unknown[0])
        return read_ahead(self._runner, source, _tenant(salt), pin_seconds)


class LLM(_Loaded):
    """A loaded model. Calls from any number of threads are batched together.

    A prompt is a text, a list of token ids, or a list of messages.
    """

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Prompt | Sequence[Prompt], **options: Unpack[ChatOptions]
    ) -> Completion | list[Completion]:
        """Continue a prompt. A list of prompts gives a list of answers."""
        answers = self._runner.complete(self._requests(prompt, options))
        return answers[0] if _is_one(prompt) else answers

    def stream(
        self, prompt: Prompt, *, on_progress: OnProgress = None, **options: Unpack[ChatOptions]
    ) -> Generator[Completion, None, None]:
        """Yield a piece for each token. Closing or dropping the iterator cancels the request."""
        return self._stream(
            self._request(prompt, options), on_progress
        )  # refuses now, not at `next`

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Generator[Completion, None, None]: ...
    def chat(
        self, messages: Sequence[Message], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Completion | Generator[Completion, None, None]:
        """The assistant's next reply, through the checkpoint's chat template."""
        request = self._request(messages, options, chat=True)
        return self._stream(request) if stream else self._runner.complete([request])[0]

    def parse(self, prompt: Prompt, model: type[Parsed], **options: Unpack[ChatOptions]) -> Parsed:
        """An answer that follows a pydantic model's schema, as an instance of that model."""
        (answer,) = self._runner.complete([self._request(prompt, _following(model, options))])
        return _instance(model, answer)

    def logits(
        self,
        prompt: Prompt,
        *,
        positions: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        cache_salt: str | None = None,
    ) -> Logits:
        """Raw logits [positions, token_ids], by default all. Position i predicts token i + 1."""
        reading = LogitsReading(
            self._runner.intake, prompt, _tenant(cache_salt), positions, token_ids
        )
        self._runner.complete(reading.start())
        return reading.logits

    def score(
        self,
        prompt: Prompt,
        continuations: Sequence[Continuation],
        *,
        cache_salt: str | None = None,
    ) -> list[float]:
        """The log-probability of each continuation. The prompt is read once."""
        scores = scoring(self._runner.intake, prompt, _tenant(cache_salt), continuations)
        self._runner.complete(scores.requests)
        return scores.totals()

    def prefill(
        self,
        prompt: Prompt,
        *,
        pin_seconds: float | None = None,
        cache_salt: str | None = None,
        on_progress: OnProgress = None,
        **options: Unpack[TemplateOptions],
    ) -> Completion:
        """Read the beginning of a prompt into the cache, while the model has nothing else to do."""
        request = self._read_ahead(prompt, cache_salt, pin_seconds, options)
        return self._runner.complete([request], on_progress)[0]

    def _stream(
        self, request: Request, on_progress: OnProgress = None
    ) -> Generator[Completion, None, None]:
        with closing(self._runner.pieces([request], on_progress)) as pieces:
            for _, piece in pieces:
                yield piece


class AsyncLLM(_Loaded):
    """LLM for asyncio. Cancelling a task cancels its requests. Loading and closing block."""

    @overload
    async def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    async def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...
    async def generate(
        self, prompt: Prompt | Sequence[Prompt], **options: Unpack[ChatOptions]
    ) -> Completion | list[Completion]:
        """Continue a prompt. A list of prompts gives a list of answers."""
        requests = await self._runner.prepare(partial(self._requests, prompt, options))
        answers = await self._runner.complete_async(requests)
        return answers[0] if _is_one(prompt) else answers

    def stream(
        self, prompt: Prompt, *, on_progress: OnProgress = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Completion]:
        """Yield a piece for each token. Closing or dropping the iterator cancels the request."""
        return self._stream(prompt, options, on_progress=on_progress)

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Coroutine[None, None, Completion]: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Completion]: ...
    def chat(
        self, messages: Sequence[Message], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Coroutine[None, None, Completion] | AsyncGenerator[Completion]:
        """The assistant's next reply: to await or, with `stream`, to iterate over."""
        return (self._stream if stream else self._answer)(messages, options, chat=True)

    async def parse(
        self, prompt: Prompt, model: type[Parsed], **options: Unpack[ChatOptions]
    ) -> Parsed:
        """An answer that follows a pydantic model's schema, as an instance of that model."""
        return _instance(model, await self._answer(prompt, _following(model, options)))

    async def logits(
        self,
        prompt: Prompt,
        *,
        positions: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        cache_salt: str | None = None,
    ) -> Logits:
        """Raw logits [positions, token_ids], by default all. Position i predicts token i + 1."""
        make = partial(
            LogitsReading, self._runner.intake, prompt, _tenant(cache_salt), positions, token_ids
        )
        reading = await self._runner.prepare(make)
        await self._runner.complete_async(reading.start())
        return reading.logits

    async def score(
        self,
        prompt: Prompt,
        continuations: Sequence[Continuation],
        *,
        cache_salt: str | None = None,
    ) -> list[float]:
        """The log-probability of each continuation. The prompt is read once."""
        make = partial(scoring, self._runner.intake, prompt, _tenant(cache_salt), continuations)
        scores = await self._runner.prepare(make)
        await self._runner.complete_async(scores.requests)
        return scores.totals()

    async def prefill(
        self,
        prompt: Prompt,
        *,
        pin_seconds: float | None = None,
        cache_salt: str | None = None,
        on_progress: OnProgress = None,
        **options: Unpack[TemplateOptions],
    ) -> Completion:
        """Read the beginning of a prompt into the cache, while the model has nothing else to do."""
        make = partial(self._read_ahead, prompt, cache_salt, pin_seconds, options)
        request = await self._runner.prepare(make)
        return (await self._runner.complete_async([request], on_progress))[0]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _answer(
        self, prompt: Prompt, options: Mapping[str, object], chat: bool = False
    ) -> Completion:
        request = await self._runner.prepare(partial(self._request, prompt, options, chat))
        return (await self._runner.complete_async([request]))[0]

    async def _stream(
        self,
        prompt: Prompt,
        options: Mapping[str, object],
        chat: bool = False,
        on_progress: OnProgress = None,
    ) -> AsyncGenerator[Completion]:
        request = await self._runner.prepare(partial(self._request, prompt, options, chat))
        async with aclosing(self._runner.pieces_async([request], on_progress)) as pieces:
            async for _, piece in pieces:
                yield piece


def _tenant(cache_salt: str | None) -> Tenant:
    return Tenant(salt=checked(SamplingParams, {"cache_salt": cache_salt}).cache_salt)


def _is_one(prompt: object) -> bool:
    if isinstance(prompt, str | Mapping) or not isinstance(prompt, Iterable):
        return True
    return isinstance(prompt, Sequence | np.ndarray) and any(
        isinstance(item, Integral | Mapping) for item in prompt[:1]
    )


def _following(model: object, options: Mapping[str, object]) -> dict[str, object]:
    if not (isinstance(model, type) and issubclass(model, BaseModel)) or "json_schema" in options:
        raise RequestError(
            "parse takes a pydantic model class. Give other schemas to generate, as json_schema.",
            "model",
        )
    return {**options, "json_schema": model}


def _instance(model: type[Parsed], answer: Completion) -> Parsed:
    if answer.finish_reason == "length":
        raise RequestError(
            f"The answer reached its limit of {len(answer.token_ids)} tokens before the "
            f"{model.__name__} was complete. Raise max_tokens, or bound the model's strings and "
            f"lists. So far it is: {answer.text}",
            "max_tokens",
        )
    return model.model_validate_json(answer.text)
