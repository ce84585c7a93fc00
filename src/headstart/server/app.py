"""Assembles the routes and serves them."""

import logging
import socket

import uvicorn
from fastapi import FastAPI, Response

from headstart.server.listener import url_of
from headstart.server.openai import errors, readings, routes, tokens
from headstart.server.served import Served

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 25  # container runtimes send SIGKILL 30 s after SIGTERM


def create_app(served: Served) -> FastAPI:
    # The documentation pages would load their scripts from a CDN.
    app = FastAPI(title="Headstart", docs_url=None, redoc_url=None)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if served.runner.healthy else 503)

    for module in (routes, readings, tokens):
        router = module.create_router(served)
        app.include_router(router, responses={"4XX": {"model": errors.ErrorBody}})
    errors.install_handlers(app)
    return app


def serve(served: Served, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the running requests."""
    config = uvicorn.Config(
        create_app(served),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    logger.info("Serving %s at %s/v1", served.name, url_of(listener))
    uvicorn.Server(config).run(sockets=[listener])
