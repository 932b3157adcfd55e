"""The one place that decides what is news about an incident."""

from vllm_watchdog.diagnosis.outcome import Change, Event
from vllm_watchdog.diagnosis.policy.history import await_service
from vllm_watchdog.diagnosis.state import Announced, FoldState
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Verdict


def take_changes(state: FoldState, verdict: Verdict) -> tuple[FoldState, tuple[Change, ...]]:
    changes = [Change(Event.RESOLVED, incident, verdict.state) for incident in state.resolved]
    state, grown = await_service(state, verdict.state)
    changes += [Change(Event.AMENDED, incident, verdict.state) for incident in grown]
    current = Announced(state.incident, verdict.state, bool(state.living())) if state.incident else None
    if current and (event := _event(state.announced, current)):
        changes.append(Change(event, current.incident, verdict.state))
    return replace(state, resolved=(), announced=current), tuple(changes)


def _event(last: Announced | None, current: Announced) -> Event | None:
    if last is None or last.incident.id != current.incident.id:
        return Event.OPENED
    if (last.incident.kind, last.incident.culprit) != (current.incident.kind, current.incident.culprit):
        return Event.CHANGED
    has_moved = current.incident.side not in (None, last.incident.side)  # a core dump may follow
    has_grown = (last.incident.history, last.incident.in_flight) != (
        current.incident.history,
        current.incident.in_flight,
    )
    if has_moved or has_grown or (last.state, last.has_processes) != (current.state, current.has_processes):
        return Event.SERVER_CHANGED
    return None
