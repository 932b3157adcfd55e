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
    share: float | None  # of the fastest pace shown; None where the counters could not be read


def spans(capture: Capture) -> list[Span]:
    """The states of the last hour, or since the start of an incident that is older."""
    incident = capture.verdict.incident
    since = min(capture.at - _WINDOW_SECONDS, (incident and incident.began_at) or capture.at)
    ends = [*(moment.at for moment in capture.timeline[1:]), capture.at]
    pairs = zip(capture.timeline, ends, strict=False)
    return [Span(moment, max(moment.at, since), end) for moment, end in pairs if end >= since]


def paces(capture: Capture) -> list[Pace]:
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
    return [Pace(start, end, None if rate is None else rate / fastest) for start, end, rate in rates]


def _rate(before: float | None, after: float | None, seconds: float) -> float | None:
    return None if before is None or after is None else max(0.0, after - before) / seconds  # a restart resets them
