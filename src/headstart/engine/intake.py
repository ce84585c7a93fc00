"""From prompts and options to checked requests. Whatever is wrong with one is found here."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headstart.engine.generation import Generation, Observer
from headstart.engine.request import Request
from headstart.errors import Fault, RequestError
from headstart.sampling.drafts import Drafter
from headstart.sampling.params import read_defaults
from headstart.sampling.sampler import Sampler
from headstart.text.stream import TextStream
from headstart.text.template import ChatTemplate, Message
from headstart.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]


class Intake:
    def __init__(
        self, folder: Path, vocab_size: int, context: int, *, isa: str, speculation: bool
    ) -> None:
        self.vocab_size, self.context = vocab_size, context
        self._isa, self._speculation = isa, speculation
        self._tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, self._tokenizer.named_tokens)
        self._defaults = read_defaults(folder)

    def encode(self, prompt: Prompt | Conversation) -> list[int]:
        """Text gets the tokenizer's start token, if it has one. Token ids are taken as they are."""
        if isinstance(prompt, Conversation):  # its template writes the start token itself
            text = self._template.render(prompt.messages)
            return self._tokenizer.encode(text, add_special_tokens=False)
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        try:
            if not isinstance(prompt, bytes):
                return [operator.index(token) for token in prompt]
        except TypeError:
            pass
        raise RequestError("A prompt must be a string or a list of token ids.", "prompt")

    def request(
        self,
        prompt: Prompt | Conversation,
        options: Mapping[str, object],
        observer: Observer | None = None,
    ) -> Request:
        """With an `observer`, logits are computed for every token of the prompt too."""
        params = self._defaults.updated(options)
        tokens = self.encode(prompt)
        if not tokens:
            raise RequestError("The prompt is empty. Give at least one token.", "prompt")
        if len(tokens) + (params.max_tokens != 0) > self.context:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, but the context holds {self.context}, "
                "the answer included. Shorten the prompt, or load the model with a larger context.",
                "prompt",
                Fault.TOO_LONG,
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"The token id {token} is out of range. Use 0 to {self.vocab_size - 1}.",
                    "prompt",
                )
        # A reply is a text of its own, where a continuation needs the space before its first word.
        padded = isinstance(prompt, Conversation) and self._tokenizer.pads_first_word
        text = TextStream(params.stop, drop_first_space=padded)
        generation = Generation(
            params,
            self._tokenizer,
            Sampler(params, self._isa),
            text,
            len(tokens),
            self.context,
            observer,
        )
        drafter = Drafter(generation.final_length) if self._speculation else None
        return Request(tokens, generation, 0 if observer else len(tokens) - 1, drafter)
