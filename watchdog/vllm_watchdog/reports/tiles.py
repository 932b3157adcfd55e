"""Each process as a tile, by host, with the age of what the tile says."""

from dataclasses import dataclass

from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import Activity, ProcessVerdict

_HOSTS_AT_A_GLANCE = 8
_CURRENT_SECONDS = 7.0  # a little more than lies between the samples of an incident
_NOT_FROM_A_STACK = frozenset({Activity.DEAD, Activity.FAILED, Activity.STOPPED, Activity.UNKNOWN})


@dataclass(frozen=True, slots=True)
class Tile:
    process: ProcessVerdict
    is_culprit: bool
    age: str  # in words; empty while it is current


def tiles_by_host(capture: Capture) -> list[tuple[str, list[Tile]]]:
    culprit = capture.verdict.incident.culprit if capture.verdict.incident else None
    read_at = {(each.host, each.stack.pid): each.stack.at for each in capture.stacks}
    hosts: dict[str, list[Tile]] = {}
    for process in capture.verdict.processes:
        host = process.host or ""
        age = _age(process, read_at.get((host, process.pid)), capture)
        hosts.setdefault(host, []).append(Tile(process, phrases.is_culprit(process, culprit), age))
    first = culprit.host if culprit and len(hosts) > _HOSTS_AT_A_GLANCE else None
    return sorted(hosts.items(), key=lambda pair: pair[0] != first)


def _age(process: ProcessVerdict, read_at: float | None, capture: Capture) -> str:
    if process.activity in _NOT_FROM_A_STACK or (read_at and capture.at - read_at <= _CURRENT_SECONDS):
        return ""
    # A peer reports what it last saw, but sends the stack, which has the time, only on suspicion.
    is_a_peers = any(node.host == process.host for node in capture.environments[1:])
    return "age unknown" if is_a_peers or not read_at else f"{phrases.duration(capture.at - read_at)} earlier"
