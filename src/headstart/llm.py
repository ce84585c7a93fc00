"""LLM and AsyncLLM: what the library, the server and the command line all call."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from queue import SimpleQueue
from typing import Literal, Self, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from headstart.engine.budget import TimedBudget
from headstart.engine.completion import Completion, join
from headstart.engine.engine import Engine
from headstart.engine.intake import Conversation, Prompt
from headstart.engine.loading import load
from headstart.engine.request import Request
from headstart.engine.thread import Delivery, EngineThread, Mailbox
from headstart.errors import EngineError
from headstart.sampling.params import SamplingOptions
from headstart.settings import Dtype, Settings
from headstart.text.template import Message

__all__ = ["LLM"]


class _Loaded:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: Dtype | None = None,
        kv_dtype: Dtype | None = None,
        threads: int | None = None,
        context: int | None = None,
        kv_tokens: int | None = None,
        prefix_cache: bool | None = None,
        speculation: bool | None = None,
    ) -> None:
        """Load a hub id or a folder. A setting left None comes from HEADSTART_* or its default."""
        settings = Settings.resolve(
            dtype=dtype,
            kv_dtype=kv_dtype,
            threads=threads,
            context=context,
            kv_tokens=kv_tokens,
            prefix_cache=prefix_cache,
            speculation=speculation,
        )
        _, self._intake, backend = load(os.fspath(model), settings)
        self._thread = EngineThread(
            Engine(backend, TimedBudget(), prefix_cache=settings.prefix_cache)
        )
        # Also runs at exit, which must not find the thread inside a native call.
        self._close = weakref.finalize(self, self._thread.close)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._intake.context

    def close(self) -> None:
        """Free the model's memory. Requests that are still running fail with EngineError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LLM(_Loaded):
    """A loaded model. Calls from any number of threads are batched together."""

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of str
        self, prompt: Prompt, **options: Unpack[SamplingOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Prompt | Sequence[Prompt], **options: Unpack[SamplingOptions]
    ) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts gives a list of answers."""
        if _is_one_prompt(prompt):
            return self._complete([self._intake.request(cast(Prompt, prompt), options)])[0]
        prompts = cast(Sequence[Prompt], prompt)
        return self._complete([self._intake.request(each, options) for each in prompts])

    def stream(
        self, prompt: Prompt, **options: Unpack[SamplingOptions]
    ) -> Generator[Completion, None, None]:
        """Yield a piece for each token. Closing or dropping the iterator cancels the request."""
        return self._stream(self._intake.request(prompt, options))  # refuses now, not at `next`

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: Literal[False] = False,
        **options: Unpack[SamplingOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: Literal[True],
        **options: Unpack[SamplingOptions],
    ) -> Generator[Completion, None, None]: ...
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> Completion | Generator[Completion, None, None]:
        """The assistant's next reply, through the checkpoint's chat template."""
        request = self._intake.request(Conversation(messages), options)
        return self._stream(request) if stream else self._complete([request])[0]

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """Raw logits [tokens, vocabulary]. Row i predicts the token after token i."""

        def keep(position: int, row: NDArray[np.float32]) -> None:
            logits[position] = row

        request = self._intake.request(prompt, {"max_tokens": 0}, keep)
        logits = np.empty((len(request.tokens), self._intake.vocab_size), np.float32)
        self._complete([request])
        return logits

    def _stream(self, request: Request) -> Generator[Completion, None, None]:
        with closing(self._pieces([request])) as pieces:
            for _, piece in pieces:
                yield piece

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        answers: list[list[Completion]] = [[] for _ in requests]
        with closing(self._pieces(requests)) as pieces:
            for index, piece in pieces:
                answers[index].append(piece)
        return [join(answer) for answer in answers]

    def _pieces(self, requests: Sequence[Request]) -> Generator[tuple[int, Completion], None, None]:
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        unfinished = len(requests)
        try:
            self._thread.submit(requests, Mailbox(inbox.put))
            while unfinished:
                index, piece = _opened(inbox.get())
                unfinished -= piece.finish_reason is not None
                yield index, piece
        finally:
            if unfinished:
                self._thread.cancel(requests)


class AsyncLLM(_Loaded):
    """The server's view of a model. Tokenizing happens off the event loop."""

    @property
    def healthy(self) -> bool:
        return self._thread.end_reason is None

    async def prepare(
        self, prompts: Sequence[Prompt | Conversation], options: Mapping[str, object]
    ) -> list[Request]:
        """Raise whatever would refuse these prompts, while a reply can still say so."""
        if self._thread.end_reason:
            raise EngineError(self._thread.end_reason)
        return await asyncio.to_thread(lambda: [self._intake.request(p, options) for p in prompts])

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, Completion]]:
        """Yield each piece with its request's index. Closing the generator cancels them all."""
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        unfinished = len(requests)
        try:
            self._thread.submit(requests, Mailbox(inbox.put_nowait, asyncio.get_running_loop()))
            while unfinished:
                index, piece = _opened(await inbox.get())
                unfinished -= piece.finish_reason is not None
                yield index, piece
        finally:
            if unfinished:
                self._thread.cancel(requests)


def _opened(delivery: Delivery) -> tuple[int, Completion]:
    index, outcome = delivery
    if isinstance(outcome, Exception):
        raise outcome
    return index, outcome


def _is_one_prompt(prompt: object) -> bool:
    if isinstance(prompt, str) or not isinstance(prompt, Iterable):
        return True
    return isinstance(prompt, Sequence | np.ndarray) and any(
        isinstance(item, Integral) for item in prompt[:1]
    )
