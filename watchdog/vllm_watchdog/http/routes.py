"""The routes of one server. Each is asynchronous and short, so that nothing can keep /metrics and /healthz waiting."""

import asyncio
import math
from dataclasses import replace

from prometheus_client import generate_latest
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from vllm_collectors.system import clock
from vllm_collectors.system.environment import Environment
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.evidence.capture import Capture, NodePage
from vllm_watchdog.http.answers import (
    LOOP_IS_STUCK_AFTER,
    METRICS_TYPE,
    EvidenceQuery,
    application,
    as_json,
    as_markdown,
    check_turning,
    download,
    guarded,
    health,
    query,
)
from vllm_watchdog.http.metrics import WatcherMetrics, build_registry
from vllm_watchdog.http.refreshing import PRIVATE, title_alone, wants_only_title, way_up
from vllm_watchdog.http.saved import SavedRoutes
from vllm_watchdog.http.sharing import SharedWork
from vllm_watchdog.live.intake import PeerRequest
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.reports.names import server_name, server_title
from vllm_watchdog.reports.page import render_page
from vllm_watchdog.reports.phrases import headline
from vllm_watchdog.reports.report import render_report
from vllm_watchdog.storage.bundle import Bundle, build_bundle
from vllm_watchdog.verdict import State

_CAPTURE_SECONDS = 10.0
_PEER_LOG_CHARACTERS = 32 << 10


class _PeerQuery(BaseModel):
    sample: bool = False
    stall: str = ""
    output_age: float | None = None
    on_devices: bool = False


def build_app(watcher: Watcher) -> Starlette:
    routes = _Routes(watcher)
    private = {
        "/": routes.page,
        "/status": routes.status,
        "/report": routes.report,
        "/dump": routes.dump,
        **routes.saved.table(),
        "/observations": routes.observations,
    }
    public = [Route("/metrics", routes.metrics), Route("/healthz", routes.healthz)]
    return application([*public, *guarded(watcher.settings.token_file, private)])


class _Routes:
    def __init__(self, watcher: Watcher) -> None:
        self._loop = watcher.loop
        self._registry = build_registry(WatcherMetrics(watcher))
        self._shared = SharedWork()
        self.saved = SavedRoutes(watcher.archive)

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=METRICS_TYPE)

    async def healthz(self, _: Request) -> Response:
        return health(self._loop.snapshot.outcome.at)

    async def status(self, _: Request) -> Response:
        return as_json(self._loop.snapshot.verdict)

    async def page(self, request: Request) -> Response:
        snapshot, up = self._loop.snapshot, way_up(request)
        if wants_only_title(request):
            check_turning(snapshot.outcome.at)
            name = server_name(snapshot.verdict, snapshot.environment, snapshot.port)
            return title_alone(server_title(headline(snapshot.verdict.state), name))

        async def render() -> str:
            capture = await self._capture(is_fresh=False)
            return await asyncio.to_thread(render_page, capture, self.saved.incidents(), up)

        return HTMLResponse(await self._shared.get(("page", up), render), headers=PRIVATE)

    async def report(self, request: Request) -> Response:
        anonymize = query(request, EvidenceQuery).anonymize

        async def render() -> str:
            return await asyncio.to_thread(render_report, await self._fresh_capture(anonymize))

        return as_markdown(await self._shared.get(("report", anonymize), render), request)

    async def dump(self, request: Request) -> Response:
        anonymize = query(request, EvidenceQuery).anonymize
        if self._loop.snapshot.verdict.state is State.ABSENT and self.saved.latest():
            return await self.saved.latest_dump(request)

        async def build() -> Bundle:
            return await asyncio.to_thread(build_bundle, await self._fresh_capture(anonymize))

        return download(await self._shared.get(("bundle", anonymize), build))

    async def observations(self, request: Request) -> Response:
        """For another node's watchdog. `sample` asks this one to read every stack for the next few seconds."""
        asked = query(request, _PeerQuery)
        age = asked.output_age if asked.output_age is not None and math.isfinite(asked.output_age) else None
        self._loop.note_peer_request(
            PeerRequest(wants_samples=asked.sample, stall=asked.stall, is_on_devices=asked.on_devices, output_age=age)
        )
        snapshot = self._loop.snapshot
        if clock.now() - snapshot.outcome.at > LOOP_IS_STUCK_AFTER / 2:
            raise HTTPException(503, "This watchdog's loop is not turning. See its log.")
        report, pids = snapshot.outcome.node_report, {process.pid for process in snapshot.outcome.processes}
        own = (each.stack for each in snapshot.stacks if each.host == report.host and each.stack.pid in pids)
        ends = snapshot.logs_at_incident
        logs = await asyncio.to_thread(lambda: ends.excerpts[:4]) if ends else ()
        page = NodePage(
            at=clock.now(),
            instance=self._loop.instance,
            report=report,
            environment=snapshot.environment or Environment(),
            stacks=tuple(own) if asked.sample or report.proof else (),
            logs=tuple(replace(log, text=log.text[-_PEER_LOG_CHARACTERS:], read_at=None) for log in logs),
        )
        return as_json(page)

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
