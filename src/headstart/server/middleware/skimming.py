"""Reserves the memory for a request's skimming, and reports on that in the reply's headers.

The bodies of the old protocols have no room for a report, and their clients may never have asked
for skimming. So the headers carry it, on every protocol alike.
"""

import asyncio
import json
from dataclasses import asdict

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headstart.processing.skimming import WAITING_FOR, skim_watcher
from headstart.processing.threads import wait_for
from headstart.server import estimates
from headstart.server.ledger import reservation_of
from headstart.skimming.report import Skim

SKIPPED_HEADER, REPORT_HEADER = "x-skipped-tokens", "x-skim"

_SHORT_CHARACTERS = 2048  # too few to be worth a reservation
_MAX_REPORT_BYTES = 3000  # by default, nginx fails a reply whose headers pass 4 KB


class _Watcher:
    """The `SkimWatcher` of one HTTP request."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._loop = scope, asyncio.get_running_loop()
        self._admitted, self._num_bytes = _SHORT_CHARACTERS, 0
        self.reports: list[Skim] = []

    def admit(self, num_characters: int) -> None:
        """A request's prompts are skimmed one at a time, so only the longest counts."""
        if num_characters > self._admitted:
            reserving = asyncio.run_coroutine_threadsafe(self._reserve(num_characters), self._loop)
            wait_for(reserving, WAITING_FOR)

    def note(self, report: Skim) -> None:
        self.reports.append(report)

    async def _reserve(self, num_characters: int) -> None:
        """On the event loop, since only that may use the ledger."""
        wanted = estimates.skimming_bytes(num_characters)
        reservation_of(self._scope).reserve_bytes(wanted - self._num_bytes)
        self._admitted, self._num_bytes = num_characters, wanted


def skimming(app: ASGIApp) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        watcher = _Watcher(scope)

        async def send_with_report(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 200:
                message["headers"] = [*message["headers"], *_headers(watcher.reports)]
            await send(message)

        previous = skim_watcher.set(watcher)
        try:
            await app(scope, receive, send_with_report)
        finally:
            skim_watcher.reset(previous)

    return middleware


def _headers(reports: list[Skim]) -> list[tuple[bytes, bytes]]:
    """The report leaves out the question, which is the user's text, and any spans that overflow."""
    if not reports:
        return []
    headers = {SKIPPED_HEADER: str(sum(report.skipped_tokens for report in reports))}
    for left_out in ({"question"}, {"question", "spans"}):
        shown = [{k: v for k, v in asdict(each).items() if k not in left_out} for each in reports]
        text = json.dumps(shown[0] if len(shown) == 1 else shown, separators=(",", ":"))
        if len(text) <= _MAX_REPORT_BYTES:
            headers[REPORT_HEADER] = text
            break
    return [(name.encode(), value.encode()) for name, value in headers.items()]
