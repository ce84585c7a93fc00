"""The OpenAI API, with the routes that we and vLLM add to it."""

from fastapi import FastAPI, Response

from headstart.server import playground
from headstart.server.metrics import Metrics
from headstart.server.protocols.openai import errors, logits, routes, tokens
from headstart.server.registry import Registry


def create_app(registry: Registry, metrics: Metrics) -> FastAPI:
    # The documentation pages would load their scripts from a CDN.
    app = FastAPI(title="Headstart", docs_url=None, redoc_url=None)
    app.state.registry = registry

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if registry.ready else 503)

    @app.get("/live")
    async def live() -> Response:
        return Response(status_code=503 if registry.failure else 200)

    @app.get("/metrics")
    async def expose_metrics() -> Response:
        return Response(metrics.expose(), media_type="text/plain; version=0.0.4")

    for module in (routes, logits, tokens):
        app.include_router(module.router, responses={"4XX": {"model": errors.ErrorBody}})
    app.router.routes += playground.routes()
    errors.install_handlers(app)
    return app
