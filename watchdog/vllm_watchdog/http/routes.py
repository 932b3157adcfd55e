"""The routes. Each is asynchronous and short, so that nothing can keep /metrics and /healthz waiting."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from prometheus_client import generate_latest
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from vllm_collectors.system import clock
from vllm_collectors.system.environment import Environment
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.evidence.capture import Capture, NodePage
from vllm_watchdog.http.access import check_access
from vllm_watchdog.http.metrics import build_registry
from vllm_watchdog.http.sharing import SharedWork
from vllm_watchdog.live.intake import PeerRequest
from vllm_watchdog.live.peer_intake import INSTANCE
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.reports.page import render_page
from vllm_watchdog.reports.report import render_report
from vllm_watchdog.storage.bundle import Bundle, build_bundle
from vllm_watchdog.storage.saved_bundle import read_capture
from vllm_watchdog.verdict import Incident, State

_LOOP_IS_STUCK_AFTER = 10.0
_CAPTURE_SECONDS = 10.0
_CHUNK_BYTES = 64 << 10
_PEER_LOG_CHARACTERS = 32 << 10
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

Query = TypeVar("Query", bound=BaseModel)


class _EvidenceQuery(BaseModel):
    anonymize: bool = False


class _PeerQuery(BaseModel):
    sample: bool = False
    stall: str = ""
    output_age: float | None = None
    on_devices: bool = False


def build_app(watcher: Watcher) -> Starlette:
    def guarded(path: str, answer: Callable[[Request], Awaitable[Response]]) -> Route:
        async def check_and_answer(request: Request) -> Response:
            check_access(request, watcher.settings.token_file)
            return await answer(request)

        return Route(path, check_and_answer)

    routes = _Routes(watcher)
    table = [
        Route("/metrics", routes.metrics),
        Route("/healthz", routes.healthz),
        guarded("/", routes.page),
        guarded("/status", routes.status),
        guarded("/report", routes.report),
        guarded("/dump", routes.dump),
        guarded("/incidents", routes.incidents),
        guarded("/incidents/{incident_id}/dump", routes.incident_dump),
        guarded("/observations", routes.observations),
    ]
    return Starlette(routes=table, exception_handlers={HTTPException: _refusal})


class _Routes:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._loop = watcher.loop
        self._registry = build_registry(watcher)
        self._shared = SharedWork()
        self._one_copy_at_a_time = asyncio.Lock()

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=_METRICS_TYPE)

    async def healthz(self, _: Request) -> Response:
        judged_at = self._loop.snapshot.outcome.at
        if judged_at and (age := clock.now() - judged_at) > _LOOP_IS_STUCK_AFTER:
            return PlainTextResponse(f"The watchdog's loop has not turned for {age:.0f} s. See its log.\n", 503)
        return PlainTextResponse("ok\n")

    async def status(self, _: Request) -> Response:
        return _json(self._loop.snapshot.verdict)

    async def page(self, _: Request) -> Response:
        async def render() -> str:
            capture = await self._capture(is_fresh=False)
            return await asyncio.to_thread(render_page, capture, self._incidents())

        return HTMLResponse(await self._shared.get("page", render), headers=_PRIVATE)

    async def report(self, request: Request) -> Response:
        anonymize = _query(request, _EvidenceQuery).anonymize

        async def render() -> str:
            return await asyncio.to_thread(render_report, await self._fresh_capture(anonymize))

        text = await self._shared.get(("report", anonymize), render)
        is_browser = "text/html" in request.headers.get("accept", "")  # some would save Markdown, not show it
        return Response(text, media_type="text/plain" if is_browser else "text/markdown", headers=_PRIVATE)

    async def dump(self, request: Request) -> Response:
        anonymize = _query(request, _EvidenceQuery).anonymize
        archive = self._watcher.archive
        saved = [each.incident.id for each in archive.records if archive.is_saved(each.incident.id)]
        if saved and self._loop.snapshot.verdict.state is State.ABSENT:
            return await self._saved_bundle(saved[0], anonymize)

        async def build() -> Bundle:
            return await asyncio.to_thread(build_bundle, await self._fresh_capture(anonymize))

        return _download(await self._shared.get(("bundle", anonymize), build))

    async def incidents(self, _: Request) -> Response:
        return _json(self._incidents())

    async def incident_dump(self, request: Request) -> Response:
        return await self._saved_bundle(request.path_params["incident_id"], _query(request, _EvidenceQuery).anonymize)

    async def _saved_bundle(self, incident_id: str, anonymize: bool) -> Response:
        archive = self._watcher.archive
        if not any(record.incident.id == incident_id for record in archive.records):
            raise HTTPException(404, "There is no such incident. /incidents lists those that are kept.")
        if not archive.is_saved(incident_id):
            await asyncio.to_thread(archive.flush, _CAPTURE_SECONDS)
        path = archive.folder.bundle_path(incident_id)
        if not await asyncio.to_thread(path.is_file):
            raise HTTPException(404, f"Its bundle is not on disk. {archive.problem or 'Use /dump for a fresh one.'}")
        if anonymize:
            return _download(await self._shared.get(path, lambda: self._anonymized_copy(path)))
        return FileResponse(path, media_type="application/gzip", filename=f"vllm-watchdog-{incident_id}.tar.gz")

    async def observations(self, request: Request) -> Response:
        """For another node's watchdog. `sample` asks this one to read every stack for the next few seconds."""
        asked = _query(request, _PeerQuery)
        age = asked.output_age if asked.output_age is not None and math.isfinite(asked.output_age) else None
        self._loop.note_peer_request(
            PeerRequest(wants_samples=asked.sample, stall=asked.stall, is_on_devices=asked.on_devices, output_age=age)
        )
        snapshot = self._loop.snapshot
        if clock.now() - snapshot.outcome.at > _LOOP_IS_STUCK_AFTER / 2:
            raise HTTPException(503, "This watchdog's loop is not turning. See its log.")
        report, pids = snapshot.outcome.node_report, {process.pid for process in snapshot.outcome.processes}
        own = (each.stack for each in snapshot.stacks if each.host == report.host and each.stack.pid in pids)
        ends = snapshot.logs_at_incident
        logs = await asyncio.to_thread(lambda: ends.excerpts[:4]) if ends else ()
        page = NodePage(
            at=clock.now(),
            instance=INSTANCE,
            report=report,
            environment=snapshot.environment or Environment(),
            stacks=tuple(own) if asked.sample or report.proof else (),
            logs=tuple(replace(log, text=log.text[-_PEER_LOG_CHARACTERS:]) for log in logs),
        )
        return _json(page)

    def _incidents(self) -> list[Incident]:
        return [record.incident for record in self._watcher.archive.records]

    async def _anonymized_copy(self, path: Path) -> Bundle:
        async with self._one_copy_at_a_time:  # each holds a whole capture in memory, twice
            try:
                return await asyncio.to_thread(lambda: build_bundle(anonymized(read_capture(path))))
            except WatchdogError as error:
                raise HTTPException(500, f"The saved bundle cannot be anonymized. {error}") from None

    async def _fresh_capture(self, anonymize: bool) -> Capture:
        capture = await self._capture(is_fresh=True)
        return await asyncio.to_thread(anonymized, capture) if anonymize else capture

    async def _capture(self, *, is_fresh: bool) -> Capture:
        async def ask() -> Capture:
            answer = asyncio.wrap_future(self._loop.ask_for_capture(is_fresh=is_fresh))
            try:
                return await asyncio.to_thread((await asyncio.wait_for(answer, _CAPTURE_SECONDS)).finish)
            except TimeoutError:
                raise HTTPException(503, "The watchdog's loop is not turning. Try `vllm-watchdog dump`.") from None

        return await self._shared.get(("capture", is_fresh), ask)


def _query(request: Request, shape: type[Query]) -> Query:
    try:
        return shape.model_validate(dict(request.query_params))
    except ValidationError as error:
        problems = [{**each, "loc": ["query", *each["loc"]]} for each in error.errors(include_url=False)]
        raise HTTPException(422, cast(str, problems)) from None  # the first release answered with such a list


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


def _json(value: object) -> Response:
    return Response(to_json(value) + b"\n", media_type="application/json")


def _download(bundle: Bundle) -> Response:
    async def chunks() -> AsyncIterator[bytes]:  # a slow client then holds one chunk, not a copy of the whole
        for start in range(0, len(bundle.data), _CHUNK_BYTES):
            yield bundle.data[start : start + _CHUNK_BYTES]

    headers = {"Content-Disposition": f'attachment; filename="{bundle.name}"', "Content-Length": str(len(bundle.data))}
    return StreamingResponse(chunks(), media_type="application/gzip", headers=headers)
