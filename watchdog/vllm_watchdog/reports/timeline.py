"""The recent past as things to draw: spans of one state, and the pace of progress."""

from dataclasses import dataclass
from itertools import pairwise

from vllm_watchdog.evidence.capture import Capture, Moment

_WINDOW_SECONDS = 3600.0


@dataclass(frozen=True, slots=True)
class Span:
    moment: Moment
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Pace:
    start: float
    end: float
    share: float  # of the fastest pace shown


def spans(capture: Capture) -> list[Span]:
    """The last hour, and the whole of an incident that is older."""
    incident = capture.verdict.incident
    since = min(capture.at - _WINDOW_SECONDS, (incident and incident.began_at) or capture.at)
    ends = [*(moment.at for moment in capture.timeline[1:]), capture.at]
    pairs = zip(capture.timeline, ends, strict=False)
    return [Span(moment, max(moment.at, since), end) for moment, end in pairs if end >= since]


def paces(capture: Capture) -> list[Pace]:
    ticks = capture.recording.ticks if capture.recording else ()
    probes = (probe for tick in ticks for probe in tick.seen.probes if probe.engines)
    counts = [(probe.at, sum(engine.tokens for engine in probe.engines)) for probe in probes]
    rates = [
        (start, end, max(0.0, after - before) / (end - start))  # a restart resets the counters
        for (start, before), (end, after) in pairwise(counts)
        if end > start
    ]
    fastest = max((rate for _, _, rate in rates), default=0.0) or 1.0
    return [Pace(start, end, rate / fastest) for start, end, rate in rates]
