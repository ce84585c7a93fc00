"""Graceful shutdown: running requests get the grace period, and the rest get an error."""

from __future__ import annotations

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from headstart.server.connections import Connections
from headstart.server.hard_exit import hard_exit
from headstart.server.lifecycle import lifecycle

if TYPE_CHECKING:
    from headstart.server.registry import Registry

logger = logging.getLogger(__name__)

_ERROR_TIMEOUT = 1  # for the errors of unfinished requests to reach their clients
_CLOSE_TIMEOUT = 3  # after the grace, for steps to end and the cache to reach the disk


async def shut_down(
    connections: Connections, registry: Registry, grace: float, cleanup: Callable[[], None]
) -> None:
    """Return once the engines have closed. If one has failed or is stuck, exit instead."""
    loop = asyncio.get_running_loop()
    deadline = time.monotonic() + grace + _CLOSE_TIMEOUT
    await _drain(connections, grace)

    clients = [served.client for served in registry]
    # A thread each, so that a slow model delays no other's errors. The loop's own may be busy.
    with ThreadPoolExecutor(len(clients) or 1) as threads:
        # Closing fails the requests in an engine, so that even a stream ends with an error event.
        closing = [loop.run_in_executor(threads, client.close) for client in clients]
        await _drain(connections, _ERROR_TIMEOUT)
        for request in connections.requests:  # those that wait for something else
            request.cancel()
        await _drain(connections, _ERROR_TIMEOUT)

        closing.append(asyncio.create_task(loop.shutdown_default_executor()))
        timeout = _CLOSE_TIMEOUT if lifecycle.skips_grace else deadline - time.monotonic()
        _, unfinished = await asyncio.wait(closing, timeout=timeout)
        if unfinished:
            logger.warning("Exiting without waiting for a step or a load that is still running")
        if failure := registry.failure:  # that engine's thread may be stuck
            print(f"Error: {failure}", file=sys.stderr, flush=True)
        if unfinished or failure:
            hard_exit(1 if failure else 0, cleanup)


async def _drain(connections: Connections, timeout: float) -> None:
    """Wait until every request has ended and its reply has been sent, or for `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        connections.close_when_idle()
        await asyncio.sleep(0.02)
        if connections.are_drained or lifecycle.skips_grace or time.monotonic() > deadline:
            return
