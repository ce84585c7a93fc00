"""Work that reads a prompt's logits and generates nothing: raw logits, and scores."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headstart.cache.addresses import Tenant
from headstart.engine.completion import Completion
from headstart.engine.intake import Intake
from headstart.engine.prompts import Prompt, Prompts, as_conversation, integers
from headstart.engine.request import Request, as_family
from headstart.errors import RequestError
from headstart.sampling.logprobs import Scorer, TokenLogprob, likeliest
from headstart.sampling.params import Logits
from headstart.text.conversation import Conversation

Continuation = str | Sequence[int]


class LogitsReading:
    """Once `start`'s request has run, `logits` has a row for each of `positions` (default: all).

    The columns are the whole vocabulary, or `token_ids`, or each row's `top` largest. In the last
    case, `top_ids` names them.
    """

    def __init__(
        self,
        prompts: Prompts,
        prompt: Prompt | Conversation,
        tenant: Tenant,
        positions: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        top: int | None = None,
    ) -> None:
        self._tenant = tenant
        self.tokens = tokens = prompts.encode(prompt)
        prompts.check_fit(tokens)
        self.positions = _counted_from_start(positions, len(tokens))
        self._columns: slice | NDArray[np.intp] = slice(None)
        self._top, width = top, top or prompts.vocab_size
        if token_ids is not None:
            self._columns = np.array(prompts.token_ids(token_ids, "token_ids"), np.intp)
            width = len(self._columns)
        if top and (token_ids is not None or top > prompts.vocab_size):
            raise RequestError(
                f"top must be at most {prompts.vocab_size}, and cannot go with token_ids.", "top"
            )
        self.shape = len(self.positions), width
        self._rows: dict[int, list[int]] = {}
        for row, position in enumerate(self.positions):
            self._rows.setdefault(position, []).append(row)

    def start(self) -> list[Request]:
        self.logits = np.empty(self.shape, np.float32)
        self.top_ids = np.empty(self.shape if self._top else 0, np.int32)
        return [reading(self.tokens, self._tenant, self._rows, self._keep)]

    def _keep(self, position: int, logits: Logits) -> None:
        likeliest(logits)  # raises if they are broken
        rows, columns = self._rows[position], self._columns
        if self._top:
            best = np.argpartition(logits, -self._top)[-self._top :]
            self.top_ids[rows] = columns = best[np.lexsort((best, -logits[best]))]
        self.logits[rows] = logits[columns]


class Scoring(NamedTuple):
    """Once `requests` have run, `entries` has a list for each continuation."""

    requests: list[Request]
    prompt_tokens: int
    entries: list[list[TokenLogprob]]

    def totals(self) -> list[float]:
        return [sum(entry.logprob for entry in each) for each in self.entries]


def scoring(
    intake: Intake,
    prompt: Prompt | Conversation,
    tenant: Tenant,
    continuations: Sequence[Continuation],
) -> Scoring:
    if isinstance(continuations, str) or not isinstance(continuations, Sequence):
        raise RequestError("continuations must be a list of texts or token ids.", "continuations")
    prompts = intake.prompts
    before_ids = before_text = prompts.encode(prompt)
    prompts.check_fit(before_ids)
    gap = ""
    if as_conversation(prompt):
        gap = " " * prompts.tokenizer.pads_first_word  # which a reply loses, and its tokens have
    elif isinstance(prompt, str) and (text := prompt.rstrip(" ")) not in ("", prompt):
        # Words are learnt with the space before them, so a lone space would mislead the model.
        before_text, gap = prompts.encode(text), prompt[len(text) :]

    has_text = any(isinstance(given, str) for given in continuations)
    result = Scoring([], len(before_text if has_text else before_ids), [])
    for given in continuations:
        if isinstance(given, str):
            tokens = before_text
            more = prompts.tokenizer.encode_exactly(gap + given) if given else []
        else:
            tokens = before_ids
            more = prompts.token_ids(given, "continuations", "a list of texts or token ids")
        if not more:
            raise RequestError("A continuation is empty. Give at least one token.", "continuations")
        prompts.check_fit(tokens + more)
        result.entries.append([])
        keep = partial(_keep_score, intake.scorer, tokens + more, result.entries[-1])
        positions = range(len(tokens) - 1, len(tokens) + len(more) - 1)
        result.requests.append(reading(tokens + more, tenant, positions, keep))
    as_family(result.requests)
    return result


def _keep_score(
    score: Scorer, tokens: list[int], into: list[TokenLogprob], position: int, logits: Logits
) -> None:
    into.append(score(logits, tokens[position + 1]))


def reading(
    tokens: list[int],
    tenant: Tenant,
    positions: Collection[int],
    keep: Callable[[int, Logits], None],
) -> Request:
    """Reads no further than the last position."""
    first, last = min(positions), max(positions)

    def consume(request: Request, position: int, logits: Logits) -> Completion | None:
        keep(position, logits)
        if position < last:
            return None
        return Completion(
            text="",
            token_ids=[],
            finish_reason="length",
            prompt_tokens=len(tokens),
            cached_tokens=request.cached_tokens,
        )

    unwanted = set(range(first, last)) - set(positions)
    return Request(tokens[: last + 1], consume, first, unwanted, tenant=tenant)


def _counted_from_start(positions: Iterable[int] | None, length: int) -> list[int]:
    if positions is None:
        return list(range(length))
    given = integers(positions, "positions", "a list of integers")
    if not given or not all(-length <= position < length for position in given):
        raise RequestError(
            f"The prompt has {length} tokens. Give one or more positions from {-length} to "
            f"{length - 1}.",
            "positions",
        )
    return [position % length for position in given]
