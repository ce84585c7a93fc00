"""The `headstart` command. A command imports what it needs when it runs, so --help is instant."""

import os
import signal
import sys


def main() -> None:
    """The entry point. It comes before the slow imports, so that no signal finds it unprepared."""
    if sys.argv[1:2] == ["serve"] and "--stop" not in sys.argv:
        # There is nothing to clean up until a port opens, and then the lifecycle takes over.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))
    from headstart.cli.app import run

    run()
