"""When the server stops, and how long it then waits for what."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from headstart.server.registry import Registry

_LAST_WORDS_SECONDS = 3  # for the errors of unfinished requests to reach their clients


class GracefulServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, registry: Registry, grace: float) -> None:
        super().__init__(config)
        self._registry, self._grace = registry, grace

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._registry.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """What still runs after the grace gets an error, rather than a cut connection."""
        closing_ports = asyncio.create_task(super().shutdown(sockets))
        if not await self._drain(self._grace):
            with ThreadPoolExecutor(1) as thread:  # the loop's own may have a backlog
                await asyncio.wrap_future(thread.submit(self._registry.close))
            await self._drain(_LAST_WORDS_SECONDS)
            for task in self.server_state.tasks:
                task.cancel()
        closing_ports.cancel()  # it would wait without end for any connection that is left

    async def _drain(self, seconds: float) -> bool:
        """Whether every request has ended, and its reply been sent, within that time."""
        state, deadline = self.server_state, time.monotonic() + seconds
        while True:
            await asyncio.sleep(0.02)
            for connection in list(state.connections):
                connection.shutdown()
            is_drained = not (state.tasks or state.connections)
            if is_drained or self.force_exit or time.monotonic() > deadline:
                return is_drained
