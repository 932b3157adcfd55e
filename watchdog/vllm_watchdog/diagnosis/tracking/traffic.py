"""Keeps what vLLM's port shows: whether it answers, the front end's own counters, its connections, and the canary."""

from http import HTTPStatus

from vllm_collectors.intervals import PROBE_INTERVAL
from vllm_collectors.observations import Answer, Canary, CanaryResult, Probe, Route
from vllm_watchdog.diagnosis.state import FoldState, Frontend, TrackedCanary, Traffic
from vllm_watchdog.plumbing.frozen import replace

# A client that has timed out may pause before it asks again.
_BETWEEN_CLIENTS_SECONDS = 2.5 * PROBE_INTERVAL


def absorb_answer(frontend: Frontend, probe: Probe) -> Frontend:
    if probe.answer is Answer.OK:
        status = probe.health_status
        is_unhealthy = frontend.is_unhealthy if status is None else status == HTTPStatus.SERVICE_UNAVAILABLE
        return Frontend(answered_at=probe.at, is_unhealthy=is_unhealthy)
    if probe.answer is Answer.TIMEOUT:
        return replace(frontend, silent_since=frontend.silent_since or probe.asked_at, timed_out_at=probe.at)
    closed_since = frontend.closed_since or probe.at if probe.answer is Answer.CLOSED else None
    return replace(frontend, silent_since=None, closed_since=closed_since)


def absorb_probe(state: FoldState, probe: Probe) -> Traffic:
    """Counts requests, pauses and clients. It must see the engines' metrics as they were before this probe."""
    traffic = state.traffic
    if probe.answer is not Answer.OK:
        return traffic
    rises = {route: count - traffic.requests_ended.get(route, 0) for route, count in probe.requests_ended}
    risen = [route for route, rise in rises.items() if rise > 0]
    known = {engine.metrics for engine in state.engines.values()}
    pauses, resumes = (max(0, rises.get(route, 0)) for route in (Route.PAUSE, Route.RESUME))
    current = (each for each in probe.engines if each.engine not in state.topology.departed_engines)
    has_news = pauses or resumes or not known.issuperset(current)
    if pauses != resumes:
        traffic = replace(traffic, paused_at=probe.at if pauses else None, is_pause_presumed=bool(pauses and resumes))
    traffic = replace(
        traffic,
        requests_ended=traffic.requests_ended | dict(probe.requests_ended),
        ended_at=traffic.ended_at | dict.fromkeys(risen, probe.at),
        changed_at=probe.at if has_news else traffic.changed_at,
        latest_calls=rises[Route.CONTROL] if Route.CONTROL in risen else traffic.latest_calls,
    )
    if not (probe.clients and state.holdups):
        return traffic
    goes_on = traffic.clients_since and state.clock.age(traffic.clients_seen_at) <= _BETWEEN_CLIENTS_SECONDS
    return replace(traffic, clients_since=traffic.clients_since if goes_on else probe.at, clients_seen_at=probe.at)


def end_pause_by_output(state: FoldState) -> FoldState:
    paused_at = state.traffic.paused_at
    if paused_at is None or all(engine.delivered_after <= paused_at for engine in state.engines.values()):
        return state
    return replace(state, traffic=replace(state.traffic, paused_at=None))


def absorb_canary(state: FoldState, news: Canary) -> TrackedCanary:
    canary = state.canary
    if news.life != state.life:
        return canary
    if news.result is CanaryResult.WAITING:
        return replace(canary, waiting_since=canary.waiting_since or news.at)
    return replace(
        canary,
        waiting_since=None,
        answered_at=news.at if news.result is CanaryResult.ANSWERED else canary.answered_at,
        refused_at=news.at if news.result is CanaryResult.REFUSED else canary.refused_at,
    )


def do_clients_wait(state: FoldState) -> bool:
    """Whether connections have stayed open. vLLM closes an idle one after 5 s, so a scrape does not count for long."""
    traffic = state.traffic
    if traffic.clients_since is None or state.now - traffic.clients_seen_at > _BETWEEN_CLIENTS_SECONDS:
        return False
    return state.clock.between(traffic.clients_since, traffic.clients_seen_at) >= state.limits.stall_after / 2
