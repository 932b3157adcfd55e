"""What the routes share: the forms of an answer, the test of a stuck loop, and work that requests do together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import Header, HTTPException, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from vllm_collectors.system import clock
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.storage.bundle import Bundle

LOOP_IS_STUCK_AFTER = 10.0
READ = ["GET", "HEAD"]
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
REFRESH_HEADER = "x-page-refresh"
_CHUNK_BYTES = 64 << 10

# What an open page asks for: `all`, or `title` from a hidden tab, which then costs the loop nothing.
Refresh = Annotated[str, Header(alias=REFRESH_HEADER)]
T = TypeVar("T")

_in_progress: dict[object, asyncio.Task[Any]] = {}


async def shared(key: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Does `work` once for all the requests that ask with the same key while it runs."""
    task = _in_progress.get(key)
    if task is None:
        task = _in_progress[key] = asyncio.create_task(work())
        task.add_done_callback(lambda _: _in_progress.pop(key))
    result: T = await asyncio.shield(task)  # one client that gives up must not cancel it for the others
    return result


def check_turning(turned_at: float, within: float = LOOP_IS_STUCK_AFTER) -> None:
    """Refuses the request if the loop is stuck, since its last verdict must not pass for the present."""
    if (age := clock.now() - turned_at) > within:
        raise HTTPException(503, f"The watchdog's loop has not turned for {age:.0f} s. See its log.")


def is_from_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def as_markdown(text: str, request: Request) -> Response:
    # Some browsers would save Markdown, and not show it.
    return Response(text, media_type="text/plain" if is_from_browser(request) else "text/markdown", headers=PRIVATE)


def as_json(value: object) -> Response:
    return Response(to_json(value) + b"\n", media_type="application/json")


def title_alone(title: str) -> Response:
    return JSONResponse({"title": title}, headers=PRIVATE)


def download(bundle: Bundle) -> Response:
    async def chunks() -> AsyncIterator[bytes]:  # a slow client then holds one chunk, not a copy of the whole
        for start in range(0, len(bundle.data), _CHUNK_BYTES):
            yield bundle.data[start : start + _CHUNK_BYTES]

    headers = {"Content-Disposition": f'attachment; filename="{bundle.name}"', "Content-Length": str(len(bundle.data))}
    return StreamingResponse(chunks(), media_type="application/gzip", headers=headers)


async def add_slash(request: Request) -> Response:
    """Redirects to the address with a slash at its end. FastAPI's own redirect would leave a proxy's prefix out."""
    name, query = quote(request.scope["path"].rpartition("/")[2], safe=""), request.url.query
    return RedirectResponse(f"./{name}/{'?' if query else ''}{query}")
