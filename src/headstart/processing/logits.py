"""Work that reads a prompt's logits and generates nothing: raw logits, and scores."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headstart.cache.hashes import Tenant
from headstart.engine.outputs import Completion
from headstart.engine.request import Request, as_family
from headstart.errors import RequestError
from headstart.processing.input_processor import InputProcessor
from headstart.processing.renderer import Prompt, as_conversation, integers
from headstart.sampling.logprobs import TokenLogprob, likeliest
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
        input_processor: InputProcessor,
        prompt: Prompt | Conversation,
        tenant: Tenant,
        positions: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        top: int | None = None,
    ) -> None:
        self._input_processor, self._tenant, renderer = (
            input_processor,
            tenant,
            input_processor.renderer,
        )
        self.tokens = tokens = renderer.encode(prompt, to_read=True)
        renderer.check_fit(tokens)
        self.positions = _counted_from_start(positions, len(tokens))
        self._columns: slice | NDArray[np.intp] = slice(None)
        self._top, width = top, top or renderer.vocab_size
        if token_ids is not None:
            self._columns = np.array(renderer.token_ids(token_ids, "token_ids"), np.intp)
            width = len(self._columns)
        if top and (token_ids is not None or top > renderer.vocab_size):
            raise RequestError(
                f"top must be at most {renderer.vocab_size}, and cannot go with token_ids.", "top"
            )
        self.shape = len(self.positions), width
        self._rows: dict[int, list[int]] = {}
        for row, position in enumerate(self.positions):
            self._rows.setdefault(position, []).append(row)

    def start(self) -> list[Request]:
        self.logits = np.empty(self.shape, np.float32)
        self.top_ids = np.empty(self.shape if self._top else 0, np.int32)
        digest = partial(_columns, self._columns, self._top)
        return [
            digesting(
                self._input_processor,
                self.tokens,
                self._tenant,
                list(self._rows),
                digest,
                self._keep,
            )
        ]

    def _keep(self, position: int, found: tuple[Any, Logits]) -> None:
        rows, (columns, logits) = self._rows[position], found
        self.logits[rows] = logits
        if self._top:
            self.top_ids[rows] = columns


def _columns(
    columns: slice | NDArray[np.intp],
    top: int | None,
    _: InputProcessor,
    position: int,
    logits: Logits,
) -> tuple[Any, Logits]:
    likeliest(logits)  # raises if they are broken
    if top:
        best = np.argpartition(logits, -top)[-top:]
        columns = best[np.lexsort((best, -logits[best]))]
    return columns, logits[columns]


class Scoring(NamedTuple):
    """Once `requests` have run, `entries` has a list for each continuation."""

    requests: list[Request]
    prompt_tokens: int
    entries: list[list[TokenLogprob]]

    def totals(self) -> list[float]:
        return [sum(entry.logprob for entry in each) for each in self.entries]


def scoring(
    input_processor: InputProcessor,
    prompt: Prompt | Conversation,
    tenant: Tenant,
    continuations: Sequence[Continuation],
) -> Scoring:
    if isinstance(continuations, str) or not isinstance(continuations, Sequence):
        raise RequestError("continuations must be a list of texts or token ids.", "continuations")
    renderer = input_processor.renderer
    before_ids = before_text = renderer.encode(prompt, to_read=True)
    renderer.check_fit(before_ids)
    gap = ""
    if as_conversation(prompt):
        gap = " " * renderer.tokenizer.pads_first_word  # which a reply loses, and its tokens have
    elif isinstance(prompt, str) and (text := prompt.rstrip(" ")) not in ("", prompt):
        # Words are learnt with the space before them, so a lone space would mislead the model.
        before_text, gap = renderer.encode(text), prompt[len(text) :]

    has_text = any(isinstance(given, str) for given in continuations)
    result = Scoring([], len(before_text if has_text else before_ids), [])
    for given in continuations:
        if isinstance(given, str):
            tokens = before_text
            renderer.check_length(given, "continuations")
            more = renderer.tokenizer.encode_exactly(gap + given) if given else []
        else:
            tokens = before_ids
            more = renderer.token_ids(given, "continuations", "a list of texts or token ids")
        if not more:
            raise RequestError("A continuation is empty. Give at least one token.", "continuations")
        renderer.check_fit(tokens + more)
        result.entries.append([])
        positions = range(len(tokens) - 1, len(tokens) + len(more) - 1)
        digest = partial(_score, tokens + more)
        keep = partial(_keep_score, result.entries[-1], positions.start)
        result.requests.append(
            digesting(input_processor, tokens + more, tenant, positions, digest, keep)
        )
    as_family(result.requests)
    return result


def _score(
    tokens: list[int], input_processor: InputProcessor, position: int, logits: Logits
) -> TokenLogprob:
    return input_processor.scorer(logits, tokens[position + 1])


def _keep_score(into: list[TokenLogprob], first: int, position: int, entry: TokenLogprob) -> None:
    into[position - first :] = [entry]  # a request that is tried again starts over


def digesting(
    input_processor: InputProcessor,
    tokens: list[int],
    tenant: Tenant,
    positions: Collection[int],
    digest: Callable[[InputProcessor, int, Logits], Any],
    keep: Callable[[int, Any], None],
) -> Request:
    """A reading that a replica can do: `digest` runs where the logits are, and `keep` here."""
    request = reading(
        tokens, tenant, positions, lambda at, logits: keep(at, digest(input_processor, at, logits))
    )
    request.recipe = partial(
        digesting, tokens=tokens, tenant=tenant, positions=positions, digest=digest
    )
    request.keep = keep
    return request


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
