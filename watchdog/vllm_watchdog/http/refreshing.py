"""What an open page asks of the routes, and the links that lead between pages."""

from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_HEADER = "x-page-refresh"  # set by refresh.js


def is_refresh(request: Request) -> bool:
    return _HEADER in request.headers


def wants_only_title(request: Request) -> bool:
    """A hidden tab does, and so costs the loop nothing."""
    return request.headers.get(_HEADER) == "title"


def title_alone(title: str) -> Response:
    return JSONResponse({"title": title}, headers=PRIVATE)


def way_up(request: Request) -> str:
    """From a server's page to its node's. Empty under `watch`."""
    root_path: str = request.scope.get("root_path", "")
    return "../" * root_path.count("/")


async def add_slash(request: Request) -> Response:
    """The redirect is relative. Starlette's own would leave a proxy's prefix out."""
    name, query = quote(request.scope["path"].rpartition("/")[2], safe=""), request.url.query
    return RedirectResponse(f"./{name}/{'?' if query else ''}{query}")
