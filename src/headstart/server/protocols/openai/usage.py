"""What a reply says of its own cost: tokens, time and progress."""

from collections.abc import Sequence
from dataclasses import asdict

from headstart.engine.outputs import Completion, Progress
from headstart.server.protocols.openai.choices import Json


def usage(prompt: int, cached: int, completion: int = 0) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def cached_for_all(siblings: Sequence[Completion]) -> int:
    """What one of them read for the others was not cached."""
    return min(answer.cached_tokens for answer in siblings)


def timings(answers: Sequence[Completion], wanted: bool | None) -> Json:
    """The field to add to a reply. Of several answers, it describes the one that took longest."""
    if not wanted:
        return {}
    phases = [asdict(answer.timings) for answer in answers if answer.timings]
    slowest = max(phases, key=lambda each: sum(each.values()))
    return {"timings": {f"{name}_ms": round(1e3 * seconds, 3) for name, seconds in slowest.items()}}


def prompt_progress(index: int, progress: Progress, seconds: float) -> Json:
    """With llama.cpp's names."""
    return {
        "index": index,
        "total": progress.prompt_tokens,
        "cache": progress.cached_tokens,
        "processed": progress.done_tokens,
        "time_ms": round(1e3 * seconds),
    }
