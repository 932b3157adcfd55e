"""Saves incidents off the loop's thread, so that a slow or full disk delays no verdict."""

import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vllm_watchdog.evidence.pending_capture import PendingCapture
from vllm_watchdog.plumbing.background import repeat
from vllm_watchdog.storage.bundle import build_bundle
from vllm_watchdog.storage.state_folder import MAX_INCIDENTS, Record, StateFolder
from vllm_watchdog.verdict import Incident, Kind, Occurrence

_RETRY_SECONDS = 10.0
_MAX_UNSAVED = 3
_MAX_LISTED = 10 * MAX_INCIDENTS  # reached only while the disk refuses them, since saving prunes


class Archive:
    def __init__(self, folder: StateFolder) -> None:
        self.folder = folder
        self.records: tuple[Record, ...] = tuple(folder.load())  # newest first; listed even if the disk refuses them
        self.opened: Counter[Kind] = Counter()
        self.problem: str | None = None
        self._has_bundle = {each.incident.id for each in self.records if folder.has_bundle(each.incident.id)}
        self._inherited = {
            each.incident.id: each.incident for each in self.records if each.incident.id in self._has_bundle
        }
        self._unsaved: dict[str, tuple[Record, PendingCapture | None]] = {}
        self._changed = threading.Condition()
        self._wake = repeat("archive", self._save_all, _RETRY_SECONDS)

    def keep(self, record: Record, pending: PendingCapture | None = None) -> None:
        identity = record.incident.id
        with self._changed:
            others = [each for each in self.records if each.incident.id != identity]
            if len(others) == len(self.records):
                self.opened[record.incident.kind] += 1
            newest_first = sorted([record, *others], key=lambda each: each.incident.opened_at or 0, reverse=True)
            self.records = tuple(newest_first[:_MAX_LISTED])
            earlier = self._unsaved.get(identity, (record, None))[1]
            # The previous watcher saw the fault begin, so its bundle is the better one until more happens.
            is_known = identity in self._inherited and _gist(self._inherited[identity]) == _gist(record.incident)
            self._unsaved[identity] = record, None if is_known else pending or earlier
            while len(self._unsaved) > _MAX_UNSAVED:
                del self._unsaved[list(self._unsaved)[1]]  # the oldest stays: the rest may be its repeats
        self._wake.set()

    def amend(self, incident: Incident) -> None:
        if known := next((each for each in self.records if each.incident.id == incident.id), None):
            self.keep(replace(known, incident=incident))

    def is_saved(self, incident_id: str) -> bool:
        return incident_id in self._has_bundle

    def is_being_saved(self, incident_id: str) -> bool:
        return incident_id in self._unsaved

    def own_bundle(self, incident_id: str) -> Path | None:
        """One that this watcher saved, and not the one before it."""
        is_own = incident_id in self._has_bundle and incident_id not in self._inherited
        return self.folder.bundle_path(incident_id) if is_own else None

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unsaved or self.problem, seconds)

    def _save_all(self) -> None:
        with self._changed:
            work = dict(self._unsaved)
        for identity, (record, pending) in work.items():
            try:
                if pending and identity in self._inherited:
                    self.folder.set_aside(identity)
                self.folder.save(record, build_bundle(pending.finish()).data if pending else None)
            except OSError as error:
                self._report(
                    f"Bundles cannot be saved: {error.strerror}. Free or remount the state folder; /dump works."
                )
                return
            if pending:
                self._has_bundle.add(identity)
                self._inherited.pop(identity, None)
            self._finish(identity, work[identity])

    def _finish(self, identity: str, saved: tuple[Record, PendingCapture | None]) -> None:
        listed = list(self.records)
        evicted = {each.incident.id for each in listed} - {each.incident.id for each in self.folder.prune(listed)}
        with self._changed:
            self.records = tuple(each for each in self.records if each.incident.id not in evicted)
            self._has_bundle -= evicted
            if self._unsaved.get(identity) is saved:
                del self._unsaved[identity]
            self.problem = None
            self._changed.notify_all()

    def _report(self, problem: str) -> None:
        with self._changed:
            self.problem = problem
            self._changed.notify_all()


def _gist(incident: Incident) -> tuple[Kind, int]:
    return incident.kind, sum(each.what is Occurrence.EXITED for each in incident.history)
