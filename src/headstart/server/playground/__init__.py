"""The page at `/`: static files that call the same API as any client."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[Route]:
    names = [each.name for each in files(__name__).iterdir() if _suffix(each.name) in _TYPES]
    paths = {"/" if name == "index.html" else f"/playground/{name}": name for name in names}
    return [
        Route(path, partial(_send, name), name=name, include_in_schema=False)
        for path, name in paths.items()
    ]


async def _send(name: str, _: Request) -> Response:
    content = (files(__name__) / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_TYPES[_suffix(name)])


def _suffix(name: str) -> str:
    return name.rpartition(".")[2]
