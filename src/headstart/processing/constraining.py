"""Chooses and compiles the grammar that a request's options and tools ask for."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from headstart.processing.renderer import Renderer
from headstart.sampling.params import SamplingParams
from headstart.text.conversation import Conversation

if TYPE_CHECKING:
    from headstart.constraints.constraint import Constraint
    from headstart.constraints.matching import Compiler


class Constraints:
    """One model's grammar compiler. llguidance is imported at first use, for a quick start."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._compiler: Compiler | None = None
        self._making_compiler = threading.Lock()

    def compile(
        self, params: SamplingParams, prompt: list[int], conversation: Conversation | None
    ) -> "Callable[[], Constraint] | None":
        """A cheap function that makes a constraint for each output, or None if none is needed."""
        if not params.constraints and not (conversation and conversation.functions):
            return None
        from headstart.constraints import grammars, matching

        renderer = self._renderer
        if conversation:
            grammar = grammars.for_reply(params, conversation, renderer.template.call_format)
        else:
            grammar = grammars.for_answer(params)
        if grammar is None:
            return None
        with self._making_compiler:
            if self._compiler is None:
                self._compiler = matching.Compiler(renderer.tokenizer, renderer.vocab_size)
        return self._compiler.compile(
            grammar,
            may_pad=self._may_pad(prompt, conversation, is_json=grammar.is_json),
            ends_with_line=grammar.param not in ("grammar", "tools") and not params.min_tokens,
        )

    def _may_pad(
        self, prompt: list[int], conversation: Conversation | None, *, is_json: bool
    ) -> bool:
        """Whether the model, left free, would put whitespace before its output.

        Elsewhere, a model that would rather write prose stalls with it, and then answers worse.
        """
        tokenizer = self._renderer.tokenizer
        is_reply = conversation is not None and conversation.opens_reply
        if tokenizer.pads_first_word if is_reply else is_json:
            return True
        return not tokenizer.spell(prompt[-1])[-1:].isspace()
