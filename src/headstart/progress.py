"""Progress of a long task: a bar on a terminal, and an occasional log line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            logger.info("%s: %d%%", description, 100 * done // total)
            last_line = time.monotonic()

    yield advance


@contextmanager
def progress_to(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the work done so far, and its total. Until then, no bar."""
    with ExitStack() as stack:
        advance, shown = None, 0

        def show(done: int, total: int) -> None:
            nonlocal advance, shown
            advance = advance or stack.enter_context(progress(description, total))
            advance(done - shown)
            shown = done

        yield show
