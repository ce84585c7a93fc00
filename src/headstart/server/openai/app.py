"""The OpenAI API, with the routes that we and vLLM add to it."""

from fastapi import FastAPI, Response

from headstart.server.openai import errors, readings, routes, tokens
from headstart.server.registry import Registry


def create_app(registry: Registry) -> FastAPI:
    # The documentation pages would load their scripts from a CDN.
    app = FastAPI(title="Headstart", docs_url=None, redoc_url=None)
    app.state.registry = registry

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if registry.healthy else 503)

    for module in (routes, readings, tokens):
        app.include_router(module.router, responses={"4XX": {"model": errors.ErrorBody}})
    errors.install_handlers(app)
    return app
