"""What an engine has done and now holds, for the metrics."""

from dataclasses import dataclass


@dataclass(slots=True)
class EngineStats:
    """Counters, and gauges that `Engine.stats` fills in."""

    cached_tokens: int = 0
    restored_tokens: int = 0  # those of them that came from disk
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0

    running: int = 0
    waiting: int = 0
    num_pages: int = 0
    held_pages: int = 0  # by requests or pins
    idle_pages: int = 0  # held by nothing, but cached
    disk_bytes: int = 0
