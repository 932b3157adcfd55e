"""Finds the incidents in bundles, folders of them and state folders."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.evidence.setup import circumstances_in
from vllm_watchdog.plumbing.codec import from_json
from vllm_watchdog.storage.bundle_files import is_bundle
from vllm_watchdog.storage.saved_bundle import SavedBundle
from vllm_watchdog.storage.state_folder import Record, checked_times
from vllm_watchdog.verdict import Circumstances, Incident, Verdict

_MAX_FILES = 100_000
_MAX_JSON_BYTES = 16 << 20
_RECORD_NAME = re.compile(r"\d{8}T\d{6}Z-.*\.json")
_UNPACKED = "verdict.json"


@dataclass(frozen=True, slots=True, kw_only=True)
class IncidentFile:
    """An incident as one file has it."""

    path: Path
    incident: Incident
    circumstances: Circumstances
    seen_until: float  # it was open at least until then
    capture: Capture | None = None  # without its logs and stacks


class Reader:
    def __init__(self, on_problem: Callable[[str], None]) -> None:
        self.usable_paths = 0
        self._on_problem = on_problem

    def read(self, paths: Sequence[Path]) -> Iterator[IncidentFile]:
        """The incidents in these files and folders. A file that cannot be used is reported, and costs no other."""
        read: set[str] = set()
        for path in (file for given in paths for file in self._files(given)):
            if (real := os.path.realpath(path)) in read:
                continue
            read.add(real)
            try:
                found = self._read(path)
            except WatchdogError as error:
                self._on_problem(str(error))
            except OSError as error:
                self._unreadable(error)
            else:
                self.usable_paths += 1
                if found:
                    yield found

    def _files(self, path: Path) -> Iterator[Path]:
        if not os.path.isdir(path):
            yield path
            return
        count = 0
        for folder, subfolders, names in os.walk(path, onerror=self._unreadable):
            subfolders.sort()
            if (count := count + len(names) + 1) > _MAX_FILES:
                self._on_problem(
                    f"{path} holds over {_MAX_FILES} files, and the rest is not read. Give its subfolders."
                )
                return
            # A hidden file is half written, or what macOS adds to a copy.
            files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from (file for file in files if os.path.isfile(file) and _may_hold_one(file, names))

    def _read(self, path: Path) -> IncidentFile | None:
        if is_bundle(path):
            return self._read_bundle(path)
        if path.stat().st_size > _MAX_JSON_BYTES or path.suffix != ".json" or not path.is_file():
            raise WatchdogError(f"{path} is neither a bundle nor a state folder. For a log, use `diagnose`.")
        try:
            data = path.read_bytes()
            incident = (from_json(Verdict, data) if path.name == _UNPACKED else from_json(Record, data)).incident
        except ValueError:
            raise WatchdogError(f"{path} is damaged, or is no incident's record. Copy it again.") from None
        return _incident_file(path, incident) if incident else None

    def _read_bundle(self, path: Path) -> IncidentFile | None:
        bundle = SavedBundle(path)
        incident = bundle.verdict().incident
        if incident is None:
            return None
        found = _incident_file(path, incident)
        try:
            whole = bundle.capture()
        except WatchdogError as error:
            self._on_problem(f"{error} Its incident is counted.")
            return found
        kept = {name: getattr(whole, name) for name in ("at", "verdict", "environments", "processes", "is_anonymized")}
        return replace(
            found,
            circumstances=incident.circumstances or circumstances_in(whole),
            seen_until=incident.resolved_at or whole.at,
            capture=Capture(**kept),
        )

    def _unreadable(self, error: OSError) -> None:
        self._on_problem(f"{error.filename} cannot be read: {error.strerror}. Check the path and its owner.")


def _may_hold_one(file: Path, neighbours: Sequence[str]) -> bool:
    if file.suffix == ".json":
        return bool(_RECORD_NAME.fullmatch(file.name)) or (file.name == _UNPACKED and "manifest.json" in neighbours)
    return is_bundle(file)


def _incident_file(path: Path, incident: Incident) -> IncidentFile:
    try:
        times = checked_times(incident)
    except ValueError:
        raise WatchdogError(f"{path} is damaged: one of its times is not a date. Copy it again.") from None
    known = incident.circumstances or Circumstances()
    return IncidentFile(path=path, incident=incident, circumstances=known, seen_until=max(times, default=0.0))
