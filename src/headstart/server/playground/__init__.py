"""The page at `/`: static files that call the same API as any client."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.routing import Route

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# By the path of each one's URL.
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in _TYPES
}


def read(path: str) -> tuple[dict[str, str], bytes]:
    """The headers and the content of one of `FILES`."""
    file = FILES[path]
    return _HEADERS | {"Content-Type": _TYPES[file.suffix]}, file.read_bytes()


def routes() -> list["Route"]:
    # Imported late: these files are also served before Starlette has been loaded.
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    def route(path: str) -> Route:
        async def send(_: Request) -> Response:
            headers, content = read(path)
            return Response(content, headers=headers)

        return Route(path, send, name=FILES[path].name, include_in_schema=False)

    return [route(path) for path in FILES]
