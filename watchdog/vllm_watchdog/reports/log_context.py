"""Finds the root cause's line in the kept logs, with the lines around it."""

import re
from dataclasses import dataclass

from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.logs.events import without_annotations

_BEFORE, _AFTER = 10, 4
# Other processes repeat an error within this many lines. An equal line further back is an earlier fault's.
_ONE_BURST = 200
_PROBE = re.compile(r'"GET /(?:metrics|health) HTTP/1.1" 200')


@dataclass(frozen=True, slots=True)
class LogContext:
    source: str
    lines: list[str]
    cause: int | None  # an index into the lines; None when they are just the log's end
    read_at: float | None = None


def log_context(capture: Capture) -> LogContext | None:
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
