"""Timed workloads for any engine, ours or a peer's, with checks that a timing is valid."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from headstart.errors import EngineError


class Timing(NamedTuple):
    """What was observed of one request."""

    arrivals: list[float]  # of the output's deltas, in seconds since its request was sent
    new_tokens: int
    cached_tokens: int


# An engine under test: (prompts, new tokens) -> a Timing for each prompt. It sends the prompts at
# once, and generates greedily, ignoring end tokens.
Subject = Callable[[Sequence[Sequence[int]], int], list[Timing]]


class Burst(NamedTuple):
    """The throughput and latencies of requests that all arrive at once."""

    tokens_per_second: float  # generated, over the whole burst, prompts included
    first_token_p50: float
    first_token_p99: float
    between_tokens_p50: float
    between_tokens_p99: float


def first_token_seconds(subject: Subject, prompt: Sequence[int]) -> float:
    return run_cold(subject, [prompt], 1)[0].arrivals[0]


def decode_rate(subject: Subject, prompt: Sequence[int], new_tokens: int) -> float:
    """Tokens a second, after the first."""
    arrivals = run_cold(subject, [prompt], new_tokens)[0].arrivals
    return (new_tokens - 1) / (arrivals[-1] - arrivals[0])


def burst(subject: Subject, prompts: Sequence[Sequence[int]], new_tokens: int) -> Burst:
    arrivals = [timing.arrivals for timing in run_cold(subject, prompts, new_tokens)]
    return Burst(
        len(prompts) * new_tokens / max(times[-1] for times in arrivals),
        *np.percentile([times[0] for times in arrivals], [50, 99]).tolist(),
        *np.percentile(np.concatenate([np.diff(times) for times in arrivals]), [50, 99]).tolist(),
    )


def run_cold(subject: Subject, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Timing]:
    """Run the prompts, and raise if one hit a cache or stopped early."""
    timings = subject(prompts, new_tokens)
    for timing in timings:
        if timing.cached_tokens or timing.new_tokens != new_tokens:
            raise EngineError(
                f"A timed request had {timing.cached_tokens} tokens cached and generated "
                f"{timing.new_tokens} of {new_tokens}. It must be cold and run to full length."
            )
    return timings
