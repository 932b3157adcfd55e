"""Judges a bundle's recorded observations again, by today's rules."""

from dataclasses import replace

from vllm_watchdog.diagnosis.fold import begin, step
from vllm_watchdog.diagnosis.inputs import Recording
from vllm_watchdog.verdict import HANG_KINDS, Verdict


def replay(recording: Recording, given: Verdict) -> Verdict:
    """Of the verdict that was given it takes one fact: when a hang began, if that was before the recording."""
    state, outcome = begin(recording.limits)
    for tick in recording.earlier:
        state, outcome, _ = step(state, tick.seen, tick.now)
    if recording.ticks:
        start, incident = recording.ticks[0].now, given.incident
        began_at = incident.began_at if incident and incident.kind in HANG_KINDS else None
        state = replace(state, watching_since=start, head_start=max(0.0, start - (began_at or start)))
    for tick in recording.ticks:
        state, outcome, _ = step(state, tick.seen, tick.now)
    return outcome.verdict


def agree(one: Verdict, other: Verdict) -> bool:
    """On whether there is a fault, its kind and its culprit. Wording and timing may differ."""
    return _fault(one) == _fault(other)


def _fault(verdict: Verdict) -> tuple[object, ...] | None:
    if verdict.incident is None:
        return None
    culprit = verdict.incident.culprit
    return verdict.incident.kind, culprit and (culprit.rank, culprit.pid, culprit.host)
