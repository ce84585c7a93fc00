"""`headstart bench`: speed by prompt length, context and concurrency, against the roofline."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from headstart.errors import SettingsError
from headstart.measure import workloads
from headstart.measure.local import LocalEngine
from headstart.settings import Given, Settings

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Report = dict[str, Any]  # docs/bench.md describes its keys
Figure = TypeVar("Figure", float, workloads.Burst)

_PROMPT_TOKENS, _CONTEXTS, _CLIENTS = (500, 2000, 3000), (64, 3000), (1, 8)


@dataclass(frozen=True)
class BenchConfig:
    """What to time. None means the default lengths, cut to the model's context."""

    prompt_tokens: Sequence[int] | None
    contexts: Sequence[int] | None
    clients: Sequence[int] | None
    client_prompt_tokens: int
    new_tokens: int
    repeats: int


def run_bench(model: str, settings: Settings, config: BenchConfig) -> Report:
    engine = LocalEngine(model, settings.with_given("speculation", Given(False, "bench")))
    context, new_tokens = engine.input_processor.renderer.context, config.new_tokens
    prompt_tokens = _lengths(config.prompt_tokens, _PROMPT_TOKENS, 1, context)
    contexts = _lengths(config.contexts, _CONTEXTS, new_tokens, context)
    (client_prompt,) = _lengths(None, [config.client_prompt_tokens], new_tokens, context)

    bench = _Bench(engine, config)
    return {
        "model": model,
        **engine.hardware,
        "kv_dtype": engine.backend.kv_dtype,
        "first_token": [bench.first_token(tokens) for tokens in prompt_tokens],
        "decode": [bench.decode(tokens) for tokens in contexts],
        "concurrency": [bench.burst(n, client_prompt) for n in config.clients or _CLIENTS],
    }


def _lengths(
    asked: Sequence[int] | None, default: Sequence[int], new_tokens: int, context: int
) -> list[int]:
    room = context - new_tokens
    lengths = list(asked or sorted({max(1, min(length, room)) for length in default}))
    if max(lengths) > room:
        raise SettingsError(
            f"A prompt of {max(lengths)} tokens and {new_tokens} new ones do not fit the context "
            f"of {context}. Choose shorter lengths."
        )
    return lengths


class _Bench:
    """Measures the ceilings again for each figure, since a shared machine's speed drifts."""

    def __init__(self, engine: LocalEngine, config: BenchConfig) -> None:
        self._engine, self._config = engine, config
        self._random = random.Random(0)
        self._renderer = engine.input_processor.renderer
        engine([self._prompt(min(64, self._renderer.context - 2))], 2)  # warms up the threads

    def first_token(self, tokens: int) -> Row:
        logger.info("Timing the first token of %d", tokens)
        engine = self._engine
        seconds, profiles = self._median(
            lambda: workloads.first_token_seconds(engine, self._prompt(tokens))
        )
        rate = engine.operations_to_first_token(tokens) / seconds
        ceiling = self._ceilings()[0]
        return {
            "prompt_tokens": tokens,
            "seconds": seconds,
            "operations_per_second": rate,
            "ceiling": ceiling,
            "share_of_ceiling": rate / ceiling,
            "profile": profiles[0],
        }

    def decode(self, context: int) -> Row:
        logger.info("Timing decoding after %d tokens", context)
        engine, new_tokens = self._engine, self._config.new_tokens
        rate, profiles = self._median(
            lambda: workloads.decode_rate(engine, self._prompt(context), new_tokens)
        )
        read = rate * engine.bytes_for_a_token(context + new_tokens // 2)
        ceiling = self._ceilings()[1]
        return {
            "context": context,
            "tokens_per_second": rate,
            "bytes_per_second": read,
            "ceiling": ceiling,
            "share_of_ceiling": read / ceiling,
            "profile": {op: seconds / (new_tokens - 1) for op, seconds in profiles[1].items()},
        }

    def burst(self, clients: int, tokens: int) -> Row:
        logger.info("Timing a burst of %d", clients)
        engine, new_tokens = self._engine, self._config.new_tokens
        figures, _ = self._median(
            lambda: workloads.burst(
                engine, [self._prompt(tokens) for _ in range(clients)], new_tokens
            )
        )
        # At best, prefill runs at the arithmetic ceiling, and all the requests then decode in one
        # batch at whichever ceiling is lower.
        operations, bandwidth = self._ceilings()
        step = max(
            clients * engine.operations_to_first_token(1) / operations,
            engine.bytes_for_a_token(clients * (tokens + new_tokens // 2)) / bandwidth,
        )
        prefill_seconds = clients * engine.operations_to_first_token(tokens) / operations
        ceiling = clients * new_tokens / (prefill_seconds + (new_tokens - 1) * step)
        return {
            "clients": clients,
            **figures._asdict(),
            "ceiling": ceiling,
            "share_of_ceiling": figures.tokens_per_second / ceiling,
        }

    def _ceilings(self) -> tuple[float, float]:
        """Operations per second, and bytes read per second."""
        return self._engine.backend.measure_ceilings()

    def _median(self, run: Callable[[], Figure]) -> tuple[Figure, list[dict[str, float]]]:
        runs = [(run(), self._engine.profiles) for _ in range(self._config.repeats)]
        return sorted(runs, key=lambda pair: pair[0])[len(runs) // 2]

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._renderer.vocab_size), k=tokens)
