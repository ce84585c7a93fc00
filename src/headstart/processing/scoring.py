"""Scoring: the log-probability of each of some continuations of a prompt."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from headstart.cache.hashes import Tenant
from headstart.engine.request import Request, new_parent_id
from headstart.errors import RequestError
from headstart.processing.input_processor import InputProcessor
from headstart.processing.logits import RowsTask
from headstart.processing.renderer import Prompt, Renderer, as_conversation
from headstart.sampling.logprobs import TokenLogprob
from headstart.sampling.params import Logits
from headstart.text.conversation import Conversation

Continuation = str | Sequence[int]


class ScoreTask(RowsTask):
    """Scores continuations that differ only in their last token, which no step has to compute."""

    def __init__(
        self, processor: InputProcessor, num_prompt_tokens: int, continuations: list[list[int]]
    ) -> None:
        super().__init__(
            range(num_prompt_tokens - 1, num_prompt_tokens + len(continuations[0]) - 1)
        )
        self._processor, self._continuations = processor, continuations

    def reduce(self, position: int, logits: Logits) -> list[TokenLogprob]:
        tokens = [each[position - self.first_logits_pos] for each in self._continuations]
        entries = {token: self._processor.scorer(logits, token) for token in set(tokens)}
        return [entries[token] for token in tokens]


class Scores:
    """Once `requests` have run, `entries` has a list for each continuation.

    The requests share the prompt's tokens and pages. A continuation's own tokens are not cached.
    """

    def __init__(
        self,
        processor: InputProcessor,
        prompt: Prompt | Conversation,
        tenant: Tenant,
        continuations: Sequence[Continuation],
    ) -> None:
        if isinstance(continuations, str) or not isinstance(continuations, Sequence):
            raise RequestError(
                "continuations must be a list of texts or token ids.", "continuations"
            )
        renderer = processor.renderer
        before_ids = renderer.encode(prompt, must_fit=True)
        renderer.check_fit(before_ids)
        before_text, gap = _before_text(renderer, prompt, before_ids)
        has_text = any(isinstance(given, str) for given in continuations)
        self.num_prompt_tokens = len(before_text if has_text else before_ids)
        self.entries: list[list[TokenLogprob]] = [[] for _ in continuations]

        encoded = [_encode(renderer, given, gap) for given in continuations]
        groups: dict[tuple[bool, tuple[int, ...]], list[int]] = {}
        for index, (given, tokens) in enumerate(zip(continuations, encoded, strict=True)):
            groups.setdefault((isinstance(given, str), tuple(tokens[:-1])), []).append(index)
        self.requests: list[Request] = []
        parent_id = new_parent_id()
        for (is_text, suffix), indices in groups.items():
            before = before_text if is_text else before_ids
            renderer.check_room(len(before) + len(suffix) + 1)
            task = ScoreTask(processor, len(before), [encoded[index] for index in indices])
            on_row = partial(self._store, indices, task.first_logits_pos)
            self.requests.append(
                Request(before, task, tenant, parent_id, suffix_token_ids=suffix, on_row=on_row)
            )

    def totals(self) -> list[float]:
        return [sum(entry.logprob for entry in each) for each in self.entries]

    def _store(self, indices: list[int], first: int, position: int, found: Any) -> None:
        for index, entry in zip(indices, found, strict=True):
            self.entries[index][position - first :] = [entry]  # a retried request starts over


def _before_text(
    renderer: Renderer, prompt: Prompt | Conversation, token_ids: list[int]
) -> tuple[list[int], str]:
    """The tokens that a continuation in text follows, and the spaces to put in front of it."""
    if as_conversation(prompt):  # a reply's text lacks the space that its first token has
        return token_ids, " " * renderer.tokenizer.pads_first_word
    if isinstance(prompt, str) and (text := prompt.rstrip(" ")) not in ("", prompt):
        # Words are learnt with the space before them, so a lone space would mislead the model.
        return renderer.encode(text), prompt[len(text) :]
    return token_ids, ""


def _encode(renderer: Renderer, given: Continuation, gap: str) -> list[int]:
    if isinstance(given, str):
        renderer.check_length(given, "continuations")
        tokens = renderer.tokenizer.encode_exactly(gap + given) if given else []
    else:
        tokens = renderer.token_ids(given, "continuations", "a list of texts or token ids")
    if not tokens:
        raise RequestError("A continuation is empty. Give at least one token.", "continuations")
    return tokens
