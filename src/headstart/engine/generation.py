"""From each row of a request's logits to the next piece of its answer."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headstart.engine.completion import Completion, FinishReason
from headstart.engine.request import Request
from headstart.sampling.logprobs import score
from headstart.sampling.params import SamplingParams
from headstart.sampling.sampler import Sampler
from headstart.text.stream import TextStream
from headstart.text.tokenizer import Tokenizer

Observer = Callable[[int, NDArray[np.float32]], None]  # gets a position and the logits after it


class Generation:
    """Serves as a Request's `consume`."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        sampler: Sampler,
        text: TextStream,
        prompt_tokens: int,
        context: int,
        observer: Observer | None = None,
    ) -> None:
        self._params, self._tokenizer, self._observer = params, tokenizer, observer
        self._prompt_tokens = prompt_tokens
        wanted = context if params.max_tokens is None else prompt_tokens + params.max_tokens
        self.final_length = min(wanted, context)
        self._sampler, self._text = sampler, text

    def __call__(self, request: Request, logits: NDArray[np.float32]) -> Completion | None:
        if self._observer:
            self._observer(request.next_output, logits)
        if request.next_output < len(request.tokens) - 1:
            return None

        tokens: list[int] = []
        text, finish_reason = "", None
        if len(request.tokens) < self.final_length:
            tokens.append(self._sampler.sample(logits))
            text, finish_reason = self._write(tokens[0], len(request.tokens) + 1)
        else:
            finish_reason = "length"

        alternatives, logprobs = self._params.logprobs, None
        if alternatives is not None:
            logprobs = [score(logits, t, alternatives, self._tokenizer.spell) for t in tokens]
        return Completion(
            text=text,
            token_ids=tokens,
            finish_reason=finish_reason,
            logprobs=logprobs,
            text_offsets=[self._text.offset] * len(tokens),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=request.cached_tokens,
        )

    def _write(self, token: int, length: int) -> tuple[str, FinishReason | None]:
        ended = token in self._tokenizer.end_tokens and not self._params.ignore_eos
        full = length == self.final_length
        silent = ended or self._tokenizer.is_special(token)
        text = self._text.push(b"" if silent else self._tokenizer.spell(token), last=ended or full)
        if ended or self._text.stopped:
            return text, "stop"
        return text, "length" if full else None
