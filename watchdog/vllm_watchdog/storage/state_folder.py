"""The state folder: a record and a bundle for each incident."""

import contextlib
import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vllm_collectors.observations import Life
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.plumbing.codec import from_json, to_json
from vllm_watchdog.plumbing.whole_files import remove_abandoned_writes, write_whole
from vllm_watchdog.verdict import Incident, State

log = logging.getLogger(__name__)

MAX_INCIDENTS = 20
MAX_BYTES = 200 << 20
_LAST_TIME = 1e11  # in Unix seconds; a date far beyond it cannot be shown
_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    incident: Incident
    state: State  # the last one while it was open
    life: Life | None = None
    format_version: int = 1


class StateFolder:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._folder = state_dir / "incidents"

    def check(self) -> None:
        try:
            self._make_folders()
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise WatchdogError(
                f"The state folder {self._state_dir} cannot be written: {error.strerror}. Give another --state-dir."
            ) from None

    def load(self) -> list[Record]:
        """Newest first. A record that cannot be read is left where it is."""
        records = []
        with contextlib.suppress(OSError):
            for path in self._folder.glob("*.json"):
                try:
                    record = _read_record(path)
                except (OSError, ValueError):
                    log.warning(
                        "%s is not a readable record, so its incident is not listed. Delete it if unwanted.", path
                    )
                    continue
                if record.incident.id == path.stem and _ID.fullmatch(path.stem):
                    records.append(record)
        return sorted(records, key=lambda record: record.incident.opened_at or 0, reverse=True)

    def bundle_path(self, incident_id: str) -> Path:
        return self._folder / f"{incident_id}.tar.gz"

    def set_aside(self, incident_id: str) -> None:
        """Keeps the bundle under a second name, before a later watcher's takes its place."""
        first = self._first_bundle_path(incident_id)
        if self.has_bundle(incident_id) and not first.exists():
            write_whole(first, self.bundle_path(incident_id).read_bytes())

    def has_bundle(self, incident_id: str) -> bool:
        return _size(self.bundle_path(incident_id)) > 0

    def save(self, record: Record, bundle: bytes | None) -> None:
        """The bundle goes first, so that nothing is listed that is not whole."""
        self._make_folders()
        path = self.bundle_path(record.incident.id)
        if bundle is not None:
            write_whole(path, bundle)
        if path.exists():
            write_whole(self._folder / f"{record.incident.id}.json", to_json(record, indent=2))

    def prune(self, records: list[Record]) -> list[Record]:
        """Repeats go first, oldest first, so that a crash loop evicts neither its first incident nor other faults."""
        kept = list(records)
        while len(kept) > MAX_INCIDENTS or (len(kept) > 2 and self._total_size(kept) > MAX_BYTES):
            kept.remove(victim := _least_needed(kept))
            with contextlib.suppress(OSError):
                (self._folder / f"{victim.incident.id}.json").unlink(missing_ok=True)
                self.bundle_path(victim.incident.id).unlink(missing_ok=True)
                self._first_bundle_path(victim.incident.id).unlink(missing_ok=True)
        remove_abandoned_writes(self._folder)
        return kept

    def _make_folders(self) -> None:
        self._state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def _total_size(self, records: list[Record]) -> int:
        ids = [record.incident.id for record in records]
        return sum(map(_size, (*map(self.bundle_path, ids), *map(self._first_bundle_path, ids))))

    def _first_bundle_path(self, incident_id: str) -> Path:
        return self._folder / f"{incident_id}.first.tar.gz"


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def checked_times(incident: Incident) -> list[float]:
    """Those of its start, opening and end that are known. Raises ValueError for one that is no date."""
    times = [at for at in (incident.began_at, incident.opened_at, incident.resolved_at) if at is not None]
    if not all(0 <= at <= _LAST_TIME for at in times):
        raise ValueError("a time is not a date")
    return times


def _read_record(path: Path) -> Record:
    record = from_json(Record, path.read_bytes())
    checked_times(record.incident)
    return record


def _least_needed(newest_first: list[Record]) -> Record:
    seen = set()
    for record in reversed(newest_first[1:]):
        if record.incident.fingerprint in seen:
            return record
        seen.add(record.incident.fingerprint)
    return newest_first[-1]
