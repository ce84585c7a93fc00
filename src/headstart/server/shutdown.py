"""When the server stops, and how long it then waits for what."""

import asyncio
import atexit
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import uvicorn

from headstart.server.registry import Registry

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1  # for the errors of unfinished requests to reach their clients
_CLOSING_SECONDS = 3  # after the grace, for steps to end and the cache to reach the disk
_TIDYING_SECONDS = 2  # so that the usual grace and all of this fit in a container runtime's 30


class GracefulServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, registry: Registry, grace: float, tidy: Callable[[], None]
    ) -> None:
        """`tidy` is called if the process has to end without returning from `run`."""
        super().__init__(config)
        self._registry, self._grace, self._tidy = registry, grace, tidy

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._registry.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """What still runs after the grace gets an error, rather than a cut connection."""
        loop = asyncio.get_running_loop()
        deadline = time.monotonic() + self._grace + _CLOSING_SECONDS
        closing_ports = asyncio.create_task(super().shutdown(sockets))
        await self._drain(self._grace)

        clients = [served.client for served in self._registry]
        # One each, so that a slow model delays no other's errors. The loop's own may be busy.
        with ThreadPoolExecutor(len(clients) or 1) as threads:
            ending = [loop.run_in_executor(threads, client.close) for client in clients]
            await self._drain(_LAST_WORDS_SECONDS)
            for task in self.server_state.tasks:
                task.cancel()
            await self._drain(_LAST_WORDS_SECONDS)
            closing_ports.cancel()  # it would wait without end for any connection that is left

            ending.append(asyncio.create_task(loop.shutdown_default_executor()))
            patience = _CLOSING_SECONDS if self.force_exit else deadline - time.monotonic()
            _, unfinished = await asyncio.wait(ending, timeout=patience)
            if unfinished:
                logger.warning("Exiting without waiting for a step or a load that is still running")
            if unfinished or self._registry.failure:  # a failed engine's thread may be stuck
                self._abandon_threads()

    async def _drain(self, seconds: float) -> None:
        """Until every request has ended and its reply has been sent, or for that long."""
        state, deadline = self.server_state, time.monotonic() + seconds
        while True:
            await asyncio.sleep(0.02)
            for connection in list(state.connections):
                connection.shutdown()
            if self.force_exit or time.monotonic() > deadline:
                return
            if not (state.tasks or state.connections):
                return

    def _abandon_threads(self) -> NoReturn:
        """No thread can be interrupted, and Python's own exit would wait for them, or crash."""

        def tidy() -> None:
            self._tidy()
            atexit._run_exitfuncs()  # which end Ray, and remove temporary folders

        if failure := self._registry.failure:
            print(f"Error: {failure}", file=sys.stderr, flush=True)
        tidying = threading.Thread(target=tidy, name="headstart-exit")
        tidying.start()
        tidying.join(_TIDYING_SECONDS)
        os._exit(1 if failure else 0)
