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
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.storage.bundle import Bundle

LOOP_IS_STUCK_AFTER = 10.0
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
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
    if turned_at and (age := clock.now() - turned_at) > LOOP_IS_STUCK_AFTER:
        return PlainTextResponse(f"The watchdog's loop has not turned for {age:.0f} s. See its log.\n", 503)
    return PlainTextResponse("ok\n")


def as_json(value: object) -> Response:
    return Response(to_json(value) + b"\n", media_type="application/json")


def download(bundle: Bundle) -> Response:
    async def chunks() -> AsyncIterator[bytes]:  # a slow client then holds one chunk, not a copy of the whole
        for start in range(0, len(bundle.data), _CHUNK_BYTES):
            yield bundle.data[start : start + _CHUNK_BYTES]

    headers = {"Content-Disposition": f'attachment; filename="{bundle.name}"', "Content-Length": str(len(bundle.data))}
    return StreamingResponse(chunks(), media_type="application/gzip", headers=headers)


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
