"""Streams a completion, with a progress bar during prefill."""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from headstart.progress import progress_to

if TYPE_CHECKING:
    from headstart.engine.outputs import Completion
    from headstart.llm import LLM
    from headstart.processing.renderer import Prompt


def stream_with_bar(
    llm: "LLM", prompt: "Prompt", **options: Any
) -> Generator["Completion", None, None]:
    with progress_to("Prefilling the prompt") as show:
        stream = llm.stream(
            prompt, on_progress=lambda now: show(now.done_tokens, now.prompt_tokens), **options
        )
        first = next(stream)
    with closing(stream):
        yield first
        yield from stream
