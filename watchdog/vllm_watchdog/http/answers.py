"""What every route shares: the guard, the query, and the forms of an answer."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from vllm_collectors.system import clock
from vllm_watchdog.http.access import check_access
from vllm_watchdog.http.refreshing import PRIVATE
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.storage.bundle import Bundle

LOOP_IS_STUCK_AFTER = 10.0
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CHUNK_BYTES = 64 << 10

Query = TypeVar("Query", bound=BaseModel)
Answer = Callable[[Request], Awaitable[Response]]


class EvidenceQuery(BaseModel):
    anonymize: bool = False


def application(routes: Sequence[BaseRoute]) -> Starlette:
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


def guarded(token_file: Path | None, answers: Mapping[str, Answer]) -> list[Route]:
    def route(path: str, answer: Answer) -> Route:
        async def check_and_answer(request: Request) -> Response:
            check_access(request, token_file)
            return await answer(request)

        return Route(path, check_and_answer)

    return [route(path, answer) for path, answer in answers.items()]


def query(request: Request, shape: type[Query]) -> Query:
    try:
        return shape.model_validate(dict(request.query_params))
    except ValidationError as error:
        problems = [{**each, "loc": ["query", *each["loc"]]} for each in error.errors(include_url=False)]
        raise HTTPException(422, cast(str, problems)) from None  # the first release answered with such a list


def health(turned_at: float) -> Response:
    problem = _standstill(turned_at)
    return PlainTextResponse(f"{problem}\n", 503) if problem else PlainTextResponse("ok\n")


def check_turning(turned_at: float) -> None:
    """What a stuck loop last said must not pass for the present."""
    if problem := _standstill(turned_at):
        raise HTTPException(503, problem)


def as_markdown(text: str, request: Request) -> Response:
    is_browser = "text/html" in request.headers.get("accept", "")  # some would save Markdown, not show it
    return Response(text, media_type="text/plain" if is_browser else "text/markdown", headers=PRIVATE)


def as_json(value: object) -> Response:
    return Response(to_json(value) + b"\n", media_type="application/json")


def download(bundle: Bundle) -> Response:
    async def chunks() -> AsyncIterator[bytes]:  # a slow client then holds one chunk, not a copy of the whole
        for start in range(0, len(bundle.data), _CHUNK_BYTES):
            yield bundle.data[start : start + _CHUNK_BYTES]

    headers = {"Content-Disposition": f'attachment; filename="{bundle.name}"', "Content-Length": str(len(bundle.data))}
    return StreamingResponse(chunks(), media_type="application/gzip", headers=headers)


def _standstill(turned_at: float) -> str | None:
    age = clock.now() - turned_at
    is_stuck = turned_at and age > LOOP_IS_STUCK_AFTER
    return f"The watchdog's loop has not turned for {age:.0f} s. See its log." if is_stuck else None


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
