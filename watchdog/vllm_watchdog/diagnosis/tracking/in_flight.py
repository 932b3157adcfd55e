"""Keeps what shows which work a fault has caught: connections, gauges, and the requests that the log names."""

from vllm_collectors.intervals import LOOP_LAG
from vllm_watchdog.diagnosis.inputs import Observations
from vllm_watchdog.diagnosis.state import AROUND_A_FAULT, FoldState
from vllm_watchdog.logs.requests import MAX_REQUESTS, added_in, dumped_in, ended_in
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Incident, InFlight, RequestInFlight

_MAX_ARRIVALS = 1024


def absorb_work(state: FoldState, seen: Observations) -> FoldState:
    work = state.caught
    for probe in seen.probes:
        if probe.clients is not None:
            work = replace(work, connections=probe.clients, counted_at=probe.at)
    if events := [event for event in seen.log_events if event.fields]:
        arrivals = dict(work.arrivals)
        for event in events:
            arrivals |= dict.fromkeys(added_in(event), state.now)
            for identity in ended_in(event):
                arrivals.pop(identity, None)
            if state.now - work.dumped_at > AROUND_A_FAULT and (dumped := dumped_in(event)):
                work = replace(work, dumped=tuple(dumped), dumped_at=state.now)
        work = replace(work, arrivals=dict(list(arrivals.items())[-_MAX_ARRIVALS:]))
    return state if work is state.caught else replace(state, caught=work)


def in_flight(state: FoldState, incident: Incident) -> InFlight | None:
    """The work that the fault caught. What was seen first stands, since clients leave, and vLLM's dump adds to it."""
    known, opened_at = incident.in_flight, incident.opened_at or state.now
    work, first = state.caught, known or InFlight()
    requests = {each.id: each for each in (first.requests if known else _unanswered(state))}
    is_dump_its_own = work.dumped_at >= (incident.began_at or opened_at) - AROUND_A_FAULT
    for each in work.dumped if is_dump_its_own else ():
        arrived_at = work.arrivals.get(each.id)
        age = None if arrived_at is None else _age(arrived_at, opened_at)
        requests[each.id] = replace(each, age=requests[each.id].age if each.id in requests else age)
    is_counted = abs(work.counted_at - opened_at) <= AROUND_A_FAULT
    found = replace(
        first if known else _by_gauges(state),
        connections=work.connections if first.connections is None and is_counted else first.connections,
        requests=tuple(requests.values())[:MAX_REQUESTS],
    )
    return found if found != InFlight() else None


def _by_gauges(state: FoldState) -> InFlight:
    """The counts of requests, unless they are zero: that may just mean that the first step never ended."""
    gauges = [each.metrics for each in state.engines.values() if each.metrics and each.demand(state.now)]
    if not gauges:
        return InFlight()
    running, waiting = sum(each.running for each in gauges), sum(each.waiting for each in gauges)
    return InFlight(running=int(running), waiting=int(waiting))


def _unanswered(state: FoldState) -> list[RequestInFlight]:
    """The requests that came after the last output. vLLM does not log that one is done, so no others are sure."""
    since = state.delivered_at + LOOP_LAG
    arrivals = state.caught.arrivals.items() if state.engines else ()
    return [RequestInFlight(id=identity, age=_age(at, state.now)) for identity, at in arrivals if at > since]


def _age(arrived_at: float, at: float) -> float:
    return float(max(0, round(at - arrived_at)))
