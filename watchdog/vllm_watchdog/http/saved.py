"""The routes for saved incidents. They need no running server."""

import asyncio
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.http.answers import Answer, EvidenceQuery, as_json, download, query
from vllm_watchdog.http.sharing import SharedWork
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.storage.bundle import Bundle, build_bundle
from vllm_watchdog.storage.saved_bundle import read_capture
from vllm_watchdog.verdict import Incident

_SAVE_SECONDS = 10.0


class SavedRoutes:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._shared = SharedWork()
        self._one_copy_at_a_time = asyncio.Lock()

    def table(self) -> dict[str, Answer]:
        return {"/incidents": self._list, "/incidents/{incident_id}/dump": self._dump}

    def incidents(self) -> list[Incident]:
        return [record.incident for record in self._archive.records]

    def latest(self) -> str | None:
        return next((each.id for each in self.incidents() if self._archive.is_saved(each.id)), None)

    async def latest_dump(self, request: Request) -> Response:
        return await self._bundle(self.latest() or "", request)

    async def _list(self, _: Request) -> Response:
        return as_json(self.incidents())

    async def _dump(self, request: Request) -> Response:
        return await self._bundle(request.path_params["incident_id"], request)

    async def _bundle(self, incident_id: str, request: Request) -> Response:
        archive, anonymize = self._archive, query(request, EvidenceQuery).anonymize
        if not any(record.incident.id == incident_id for record in archive.records):
            raise HTTPException(404, "There is no such incident. /incidents lists those that are kept.")
        if not archive.is_saved(incident_id):
            await asyncio.to_thread(archive.flush, _SAVE_SECONDS)
        path = archive.folder.bundle_path(incident_id)
        if not await asyncio.to_thread(path.is_file):
            raise HTTPException(404, f"Its bundle is not on disk. {archive.problem or 'Use /dump for a fresh one.'}")
        if anonymize:
            return download(await self._shared.get(path, lambda: self._anonymized_copy(path)))
        return FileResponse(path, media_type="application/gzip", filename=f"vllm-watchdog-{incident_id}.tar.gz")

    async def _anonymized_copy(self, path: Path) -> Bundle:
        async with self._one_copy_at_a_time:  # each holds a whole capture in memory, twice
            try:
                return await asyncio.to_thread(lambda: build_bundle(anonymized(read_capture(path))))
            except WatchdogError as error:
                raise HTTPException(500, f"The saved bundle cannot be anonymized. {error}") from None
