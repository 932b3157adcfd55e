"""Makes one incident of all the files that tell of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_watchdog.commands.incidents.reading import IncidentFile
from vllm_watchdog.verdict import Circumstances, Incident


@dataclass(frozen=True, slots=True)
class MergedIncident:
    copies: tuple[IncidentFile, ...]  # the best informed first

    @property
    def incident(self) -> Incident:
        return self.copies[0].incident

    @property
    def began_at(self) -> float | None:
        times = (at for each in self.copies for at in (each.incident.began_at, each.incident.opened_at))
        return min((at for at in times if at is not None), default=None)

    @property
    def opened_at(self) -> float:
        return min(each.incident.opened_at or each.seen_until for each in self.copies)

    @property
    def seen_until(self) -> float:
        return max(each.seen_until for each in self.copies)

    @property
    def is_anonymized(self) -> bool:
        return all(map(_is_anonymized, self.copies))

    @property
    def circumstances(self) -> Circumstances:
        """Where it happened, from the first file that says. Records of format 1 do not, but their bundles do."""
        known = (each.circumstances for each in self.copies if each.circumstances != Circumstances())
        return next(known, Circumstances())

    @property
    def node(self) -> str | None:
        """Where the fault was, which need not be where it was recorded."""
        culprit, node = self.incident.culprit, self.circumstances.node
        host = culprit.host if culprit else None
        own = {each.capture.environments[0].host for each in self.copies if each.capture and each.capture.environments}
        return host if host and (node is None or (own and host not in own)) else node


def merged(files: Iterable[IncidentFile]) -> list[MergedIncident]:
    """One incident for each fault that the files tell of, oldest first."""
    # Servers that fail alike within a second share an id.
    copies: dict[tuple[str, float | None], list[IncidentFile]] = defaultdict(list)
    for each in files:
        copies[each.incident.id, each.incident.opened_at].append(each)
    incidents: list[MergedIncident] = []
    latest: dict[tuple[object, ...], int] = {}
    for one in sorted(map(_of, copies.values()), key=lambda each: each.began_at or 0):
        fault = _fault(one)
        if fault and fault in latest and _is_the_same(earlier := incidents[latest[fault]], one):
            incidents[latest[fault]] = _of((*earlier.copies, *one.copies))
            continue
        if fault:
            latest[fault] = len(incidents)
        incidents.append(one)
    return incidents


def _of(copies: Sequence[IncidentFile]) -> MergedIncident:
    """Merges one incident's files, the latest first, since later evidence refines an incident."""
    return MergedIncident(tuple(sorted(copies, key=lambda each: (_is_anonymized(each), -each.seen_until))))


def _is_anonymized(file: IncidentFile) -> bool:
    return file.capture is not None and file.capture.is_anonymized


def _fault(one: MergedIncident) -> tuple[object, ...] | None:
    """What identifies a fault: its kind, and its culprit or else the server's first process. None if masked."""
    culprit = one.incident.culprit
    processes = (process for each in one.copies if each.capture for process in each.capture.verdict.processes)
    process = culprit if culprit and culprit.pid else next(processes, None)
    return (one.incident.kind, process.host, process.pid) if process and not one.is_anonymized else None


def _is_the_same(earlier: MergedIncident, later: MergedIncident) -> bool:
    """Whether two ids are of one fault. Two nodes' watchdogs, or a watchdog and `dump`, each give it their own."""
    # Containers on one host can share its name and their pids, but not their processes' start.
    starts = [_starts(earlier), _starts(later)]
    are_twins = any(starts[1].get(process, start) != start for process, start in starts[0].items())
    were_open_together = max(earlier.opened_at, later.opened_at) < min(earlier.seen_until, later.seen_until)
    return were_open_together and not are_twins


def _starts(one: MergedIncident) -> dict[tuple[str, int], int]:
    captures = [each.capture for each in one.copies if each.capture and each.capture.environments]
    return {(each.environments[0].host, own.pid): own.start_ticks for each in captures for own in each.processes}
