"""Attention policies: which tokens a query attends to, as data that a backend can compile."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headstart.errors import SettingsError
from headstart.imports import import_object
from headstart.model import rankers
from headstart.model.config import Config
from headstart.model.weights import Model
from headstart.settings import Settings

# Sparse prefill leaves these dense: the start has little to skip, and the end holds the question.
_DENSE_START, _DENSE_END = 1024, 64
MAX_DENSE_PROMPT = 2048


@dataclass(frozen=True, eq=False)
class AttentionPolicy:
    """The defaults are dense attention. Decoding may be sparse by sketches, or by eviction."""

    keep: float = 1  # up to 1, a share of the tokens so far; above that, a count
    keep_least: int = 0  # however small that share is
    keep_first: int = 0
    keep_last: int = 0

    # Each key leaves a sketch of so many dimensions, by which the tokens are ranked.
    sketched: int = 0
    scored: int = 0  # if fewer than that, the dimensions in which the queries are largest
    bases: rankers.Floats | None = None  # [layer, K/V head, head size, sketched], to sketch in
    rank: rankers.Ranker | None = None  # ranks whole keys, in place of the kernels

    evicts: bool = False
    window: int | None = None  # the model's, where it evicts

    coverage: float | None = None  # with sparse prefill, the share of attention that it keeps

    @property
    def decodes_sparsely(self) -> bool:
        return self.evicts or self.sketched > 0

    def kv_budget(self, seq_len: ArrayLike) -> NDArray[np.int32]:
        """Of so many tokens, how many are attended to, or else left stored."""
        wanted: ArrayLike = self.keep
        if self.keep <= 1:
            # Past the window a token expires with every step, so what is stored must stop growing.
            counted = np.minimum(seq_len, self.window) if self.window and self.keep < 1 else seq_len
            wanted = np.maximum(np.ceil(np.multiply(counted, self.keep)), self.keep_least)
        budget = np.minimum(seq_len, np.maximum(wanted, self.keep_first + self.keep_last))
        if self.window:  # eviction reorders tokens, so a window can mask none
            budget = np.where(budget < seq_len, np.minimum(budget, max(1, self.window - 1)), budget)
        return np.asarray(budget, np.int32)

    def skips_blocks(
        self, positions: NDArray[np.int32], prompt_lengths: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        inside = (positions >= _DENSE_START) & (positions < prompt_lengths - _DENSE_END)
        return inside & (prompt_lengths > MAX_DENSE_PROMPT) & (self.coverage is not None)


def policy_for(
    settings: Settings, model: Model, bases: rankers.Floats | None = None
) -> AttentionPolicy:
    """`bases` are Loki's, for the whole model. Without them, it only tells its pages' size."""
    config, first = model.config, model.first_kv_head
    _check(settings, config)
    size, dimensions = config.head_size, settings.dimensions
    count = ceil(size * dimensions) if dimensions <= 1 else int(dimensions)
    dense = AttentionPolicy(coverage=settings.prefill_coverage if settings.sparse_prefill else None)
    sparse = replace(
        dense, **settings.model_dump(include={"keep", "keep_least", "keep_first", "keep_last"})
    )
    by_whole_keys = replace(sparse, sketched=size, scored=size)
    bases = None if bases is None else bases[:, first : first + config.kv_heads, :, :count]
    match settings.attention, settings.reference_kernels:
        case "dense", _:
            return dense
        case "topk", False:
            return by_whole_keys
        case "topk", True:
            return replace(by_whole_keys, rank=rankers.top_k)
        case "loki", False:
            return replace(sparse, sketched=count, scored=count, bases=bases)
        case "loki", True:
            return replace(
                by_whole_keys, rank=None if bases is None else partial(rankers.loki, bases)
            )
        case "sparq", False:
            return replace(by_whole_keys, scored=count)
        case "sparq", True:
            return replace(by_whole_keys, rank=partial(rankers.sparq, count))
        case "h2o", False:
            windows = filter(None, map(config.window, range(config.layers)))
            return replace(sparse, evicts=True, window=min(windows, default=None))
        case "h2o", True:
            raise SettingsError("h2o ranks nothing, so it has no reference kernels. Use the tuned.")
    rank = import_object(settings.attention, "attention")
    if not callable(rank):
        raise SettingsError(f"{settings.attention} is no function. docs/sparse.md shows one.")
    return replace(by_whole_keys, rank=lambda q, k, layer, head: rank(q, k, layer, first + head))


def _check(settings: Settings, config: Config) -> None:
    if settings.attention == "dense":
        return
    always = settings.keep_first + settings.keep_last
    if 1 < settings.keep < always:
        raise SettingsError(
            f"keep is {settings.keep:g}, but keep_first and keep_last alone keep {always} tokens. "
            "Raise the first, or lower the others."
        )
    if settings.dimensions > config.head_size:
        raise SettingsError(
            f"dimensions is {settings.dimensions:g}, but this model's heads have "
            f"{config.head_size}. Choose at most that."
        )
    if settings.attention == "h2o" and settings.sparse_prefill:
        raise SettingsError("h2o needs all of a prompt's scores. Turn sparse_prefill off.")
