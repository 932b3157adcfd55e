"""The routes for saved incidents. They need no running server."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.http.answers import Answer, EvidenceQuery, as_json, as_markdown, download, query
from vllm_watchdog.http.refreshing import PRIVATE, add_slash
from vllm_watchdog.http.sharing import SharedWork
from vllm_watchdog.reports.page import render_past_page
from vllm_watchdog.reports.report import render_report
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.storage.bundle import Bundle, build_bundle
from vllm_watchdog.storage.saved_bundle import read_capture
from vllm_watchdog.storage.state_folder import Record
from vllm_watchdog.verdict import Gap, Incident, Verdict

_SAVE_SECONDS = 10.0
# A bundle is written while its incident is young. These go on changing in the record.
_RECORDED_LATER = ("began_at", "resolved_at", "start_was_seen", "end_was_seen", "history", "in_flight", "circumstances")

T = TypeVar("T")


class SavedRoutes:
    _one_bundle_at_a_time: ClassVar = asyncio.Lock()  # of all servers: each holds a whole capture in memory, twice

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._shared = SharedWork()

    def table(self) -> dict[str, Answer]:
        return {
            "/incidents": self._list,
            "/incidents/{incident_id}": add_slash,
            "/incidents/{incident_id}/": self._page,
            "/incidents/{incident_id}/report": self._report,
            "/incidents/{incident_id}/dump": self._dump,
        }

    def incidents(self) -> list[Incident]:
        return [record.incident for record in self._archive.records]

    def latest(self) -> str | None:
        return next((each.id for each in self.incidents() if self._archive.is_saved(each.id)), None)

    async def latest_dump(self, request: Request) -> Response:
        return await self._bundle(self.latest() or "", request)

    async def _list(self, _: Request) -> Response:
        return as_json(self.incidents())

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(await self._rendered(render_past_page, request), headers=PRIVATE)

    async def _report(self, request: Request) -> Response:
        return as_markdown(await self._rendered(render_report, request), request)

    async def _dump(self, request: Request) -> Response:
        return await self._bundle(request.path_params["incident_id"], request)

    async def _rendered(self, render: Callable[[Capture], str], request: Request) -> str:
        anonymize = query(request, EvidenceQuery).anonymize
        record, path = await self._find(request.path_params["incident_id"])

        def work() -> str:
            try:
                capture = _with_later_news(read_capture(path), record.incident)
            except WatchdogError as error:
                if anonymize:  # the names to mask are learned from the bundle
                    raise HTTPException(500, f"Without its bundle it cannot be anonymized. {error}") from None
                capture = _record_alone(record, str(error))
            return render(anonymized(capture) if anonymize else capture)

        return await self._in_turn((path, render, anonymize), work)

    async def _bundle(self, incident_id: str, request: Request) -> Response:
        anonymize = query(request, EvidenceQuery).anonymize
        _, path = await self._find(incident_id)
        if not await asyncio.to_thread(path.is_file):
            hint = self._archive.problem or "Use /dump for a fresh one."
            raise HTTPException(404, f"Its bundle is not on disk. {hint}")
        if anonymize:
            return download(await self._in_turn(path, lambda: _anonymized_copy(path)))
        return FileResponse(path, media_type="application/gzip", filename=f"vllm-watchdog-{incident_id}.tar.gz")

    async def _find(self, incident_id: str) -> tuple[Record, Path]:
        archive = self._archive
        record = next((each for each in archive.records if each.incident.id == incident_id), None)
        if record is None:
            raise HTTPException(404, "There is no such incident. /incidents lists those that are kept.")
        if not archive.is_saved(incident_id):
            await asyncio.to_thread(archive.flush, _SAVE_SECONDS)
        return record, archive.folder.bundle_path(incident_id)

    async def _in_turn(self, key: object, work: Callable[[], T]) -> T:
        async def wait_and_work() -> T:
            async with self._one_bundle_at_a_time:
                return await asyncio.to_thread(work)

        return await self._shared.get(key, wait_and_work)


def _anonymized_copy(path: Path) -> Bundle:
    try:
        return build_bundle(anonymized(read_capture(path)))
    except WatchdogError as error:
        raise HTTPException(500, f"The saved bundle cannot be anonymized. {error}") from None


def _with_later_news(capture: Capture, recorded: Incident) -> Capture:
    """The finding stays the bundle's, so that it agrees with the stacks and the log beside it."""
    news = {name: getattr(recorded, name) for name in _RECORDED_LATER}
    incident = replace(capture.verdict.incident or recorded, **news)
    return replace(capture, verdict=replace(capture.verdict, incident=incident))


def _record_alone(record: Record, problem: str) -> Capture:
    incident, gap = record.incident, Gap("bundle", f"Only the incident's record is shown. {problem}")
    verdict = Verdict(state=record.state, summary=incident.summary, incident=incident, gaps=(gap,))
    return Capture(at=incident.resolved_at or incident.opened_at or 0.0, verdict=verdict)
