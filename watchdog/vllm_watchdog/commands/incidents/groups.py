"""Incidents of one cause, whatever the rank, and what they have in common. These fields are public."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_collectors.text import valid_text
from vllm_watchdog.commands.incidents.reading import MergedIncident
from vllm_watchdog.verdict import Culprit, Kind

Counts = dict[str, int]  # incidents by value, the commonest first; those without one are left out


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupedIncident:
    id: str
    began_at: float | None
    resolved_at: float | None
    files: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    kind: Kind
    cause: str
    count: int
    summary: str  # of the latest
    first_seen: float | None  # when the first began, in Unix seconds
    last_seen: float | None  # when the latest began
    nodes: Counts
    devices: Counts
    ranks: Counts
    versions: dict[str, Counts]  # by package or driver
    models: Counts
    workloads: Counts
    images: Counts
    fingerprints: Counts
    incidents: tuple[GroupedIncident, ...]  # oldest first


def grouped(oldest_first: Iterable[MergedIncident]) -> list[Group]:
    """Groups incidents by cause: the commonest first, and of those the most recent."""
    alike: dict[tuple[Kind, str], list[MergedIncident]] = defaultdict(list)
    for each in oldest_first:
        alike[each.incident.kind, each.incident.cause].append(each)
    return sorted(map(_group, alike.values()), key=lambda group: (-group.count, -(group.last_seen or 0)))


def _group(members: Sequence[MergedIncident]) -> Group:
    latest = members[-1].incident
    times = [each.began_at for each in members if each.began_at is not None]
    culprits = [each.incident.culprit for each in members]
    # Every anonymized bundle has a host-1 and a model-1.
    named = [each for each in members if not each.is_anonymized]
    known = [each.circumstances for each in named]
    versions = [each.circumstances.versions for each in members]
    packages = sorted({name for each in versions for name in each}, key=lambda name: (name != "vllm", name))
    return Group(
        kind=latest.kind,
        cause=latest.cause,
        count=len(members),
        summary=latest.summary,
        first_seen=min(times, default=None),
        last_seen=max(times, default=None),
        nodes=_counts(each.node for each in named),
        devices=_counts(map(_device, named)),
        ranks=_counts(str(each.rank) for each in culprits if each and each.rank is not None),
        versions={name: _counts(each.get(name) for each in versions) for name in packages},
        models=_counts(each.model for each in known),
        workloads=_counts("/".join(filter(None, (each.namespace, each.workload))) for each in known),
        images=_counts(each.image for each in known),
        fingerprints=_counts(each.incident.fingerprint for each in members),
        incidents=tuple(map(_grouped_incident, members)),
    )


def _grouped_incident(one: MergedIncident) -> GroupedIncident:
    bundles_first = sorted(one.copies, key=lambda each: each.path.suffix == ".json")
    files = tuple(valid_text(str(each.path)) for each in bundles_first)
    return GroupedIncident(id=one.incident.id, began_at=one.began_at, resolved_at=one.incident.resolved_at, files=files)


def _device(one: MergedIncident) -> str | None:
    """Names the culprit's GPU, by its UUID where there is one, since each container numbers its GPUs afresh."""
    culprit = one.incident.culprit or Culprit()
    name = culprit.device_uuid or (None if culprit.device is None else f"GPU {culprit.device}")
    return f"{name} on {one.node}" if name and one.node else name


def _counts(values: Iterable[str | None]) -> Counts:
    return dict(Counter(filter(None, values)).most_common())
