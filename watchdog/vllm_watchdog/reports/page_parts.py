"""Works out what only the page shows: a tile for each process, the timeline, and the log around the root cause."""

import re
from dataclasses import dataclass
from itertools import pairwise

from vllm_watchdog.evidence.capture import Capture, Moment
from vllm_watchdog.logs.events import without_annotations
from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import Activity, ProcessVerdict

_HOSTS_AT_A_GLANCE = 8
_CURRENT_SECONDS = 7.0  # a little more than lies between the samples of an incident
_NOT_FROM_A_STACK = frozenset({Activity.DEAD, Activity.FAILED, Activity.STOPPED, Activity.UNKNOWN})

_TIMELINE_SECONDS = 3600.0

_BEFORE, _AFTER = 10, 4  # lines of the log, around the root cause
# Other processes repeat an error within this many lines. An equal line further back is an earlier fault's.
_ONE_BURST = 200
_PROBE = re.compile(r'"GET /(?:metrics|health) HTTP/1.1" 200')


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


@dataclass(frozen=True, slots=True)
class Span:
    moment: Moment
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class PaceFigures:
    start: float
    end: float
    share: float | None  # of the fastest pace shown; None where the counters could not be read


def spans(capture: Capture) -> list[Span]:
    """The states of the last hour, or since the start of an incident that is older."""
    incident = capture.verdict.incident
    since = min(capture.at - _TIMELINE_SECONDS, (incident and incident.began_at) or capture.at)
    ends = [*(moment.at for moment in capture.timeline[1:]), capture.at]
    pairs = zip(capture.timeline, ends, strict=False)
    return [Span(moment, max(moment.at, since), end) for moment, end in pairs if end >= since]


def paces(capture: Capture) -> list[PaceFigures]:
    """The token rate between probes, up to the time of the capture, so that an old rate cannot pass for the present."""
    ticks = capture.recording.ticks if capture.recording else ()
    probes = (probe for tick in ticks for probe in tick.seen.probes)
    counts = [(probe.at, sum(engine.tokens for engine in probe.engines) if probe.engines else None) for probe in probes]
    rates = [
        (start, end, _rate(before, after, end - start))
        for (start, before), (end, after) in pairwise([*counts, (capture.at, None)])
        if end > start
    ]
    known = [rate for _, _, rate in rates if rate is not None]
    if not known:
        return []
    fastest = max(known) or 1.0
    return [PaceFigures(start, end, None if rate is None else rate / fastest) for start, end, rate in rates]


def _rate(before: float | None, after: float | None, seconds: float) -> float | None:
    return None if before is None or after is None else max(0.0, after - before) / seconds  # a restart resets them


@dataclass(frozen=True, slots=True)
class LogContext:
    source: str
    lines: list[str]
    cause: int | None  # an index into the lines; None when they are just the log's end
    read_at: float | None = None


def log_context(capture: Capture) -> LogContext | None:
    """The root cause's line in the kept logs, with the lines around it, or else the log's end."""
    incident = capture.verdict.incident
    if incident is None:
        return None
    logs = (*capture.logs_at_incident, *capture.logs)
    if quoted := next((item for item in incident.evidence if item.source == "log"), None):
        words = without_annotations(quoted.text).strip()[:80]
        # A peer's log has another name here than in its evidence.
        for log in sorted(logs, key=lambda log: log.source != quoted.file):
            lines = log.text.splitlines()
            if words and (hits := [index for index, line in enumerate(lines) if words in line]):
                first = hits.pop()
                while hits and first - hits[-1] <= _ONE_BURST:
                    first = hits.pop()
                start = max(0, first - _BEFORE)
                return LogContext(log.source, lines[start : first + _AFTER + 1], first - start, log.read_at)
    for log in sorted((*capture.logs, *capture.logs_at_incident), key=lambda log: -(log.read_at or 0)):
        if lines := [line for line in log.text.splitlines() if not _PROBE.search(line)]:
            return LogContext(log.source, lines[-_BEFORE:], None, log.read_at)
    return None
