"""The state of a server that is ready and has no incident. Healthy needs evidence."""

from vllm_collectors.intervals import FLOWING_PROBE_INTERVAL, TABLE_INTERVAL
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.blame.path import sentence_for
from vllm_watchdog.diagnosis.policy.incidents import is_inherited_fault_unrefuted
from vllm_watchdog.diagnosis.state import (
    FIRST_LOOK_SECONDS,
    FRESH_SECONDS,
    METRICS_LAST_SECONDS,
    EngineProgress,
    FoldState,
)
from vllm_watchdog.diagnosis.tracking.peers import does_group_deliver, is_group_untroubled
from vllm_watchdog.diagnosis.tracking.views import view
from vllm_watchdog.diagnosis.tracking.waits import held_up, undelivered_since
from vllm_watchdog.verdict import Activity, State

_RECENT_SECONDS = 4.0


def state_while_serving(state: FoldState) -> tuple[State, str]:
    if doubt := _doubt(state):
        return State.SUSPECT, doubt
    now, engines = state.now, state.engines.values()
    if any(_delivers(engine, state) for engine in engines):
        return State.SERVING, "vLLM is serving."
    if state.waits and all(_steps_for_nobody(state.engines[key], state) for key in state.waits):
        return State.IDLE, "vLLM has no request. Its engine keeps stepping, as it does beside other engines."
    if state.waits or any(
        now - each.turned_at <= _RECENT_SECONDS and each.idle_at < each.turned_at for each in engines
    ):
        return State.SERVING, "vLLM is at work on a request."
    if engines and all(_is_idle(key, state) for key in state.engines):
        if all(each.metrics and each.metrics.asleep for each in engines):
            return State.SLEEPING, "vLLM is asleep."
        paused = "vLLM is idle, and may be paused." if state.traffic.is_pause_presumed else "vLLM is paused."
        return State.IDLE, paused if state.traffic.paused_at else "vLLM is idle and ready."
    if not engines and (judged := _state_of_workers(state)):
        return judged, "This node runs workers only. The watchdog beside the engine judges their progress."
    if now - state.canary.answered_at <= METRICS_LAST_SECONDS:
        return State.SERVING, "vLLM answers the canary."
    return State.UNKNOWN, "vLLM is running, but its progress cannot be seen."


def _state_of_workers(state: FoldState) -> State | None:
    """A rank at work looks the same whether or not it is stuck, so only news of output shows that it serves."""
    ranks = state.living(Role.WORKER)
    if not ranks:
        return None
    if does_group_deliver(state):
        return State.SERVING
    are_idle = all(view(rank, state).activity is Activity.IDLE for rank in ranks)
    is_current = is_group_untroubled(state) or all(rank.reading(state.now) for rank in ranks)
    return State.IDLE if are_idle and is_current else State.UNKNOWN


def _doubt(state: FoldState) -> str | None:
    """A request gets a few seconds for its first output, but only from a server that was seen healthy before it."""
    is_first_look = state.now - state.life_seen_at < FIRST_LOOK_SECONDS and not state.delivered_at
    patience = TABLE_INTERVAL if is_first_look else state.limits.suspect_after
    holdup = next((each for each in state.holdups if state.clock.since(each.since) >= patience), None)
    if holdup and holdup.stage:
        return sentence_for(holdup, state)
    if held := state.waits.keys() if is_first_look else held_up(state):
        quiet = state.lasted(min(state.waits[key].since for key in held))
        return f"Work is pending and nothing has advanced for {quiet:.0f} s."
    if is_first_look and not state.is_at_rest and any(each.is_ahead_of_its_metrics for each in state.engines.values()):
        return "vLLM's metrics do not match what its engine does, so output may not be getting out."
    if is_inherited_fault_unrefuted(state):
        return "Output was not getting out when the watchdog last ran, and none has been delivered since."
    if state.frontend.silent_since is not None:
        return "The API server is slow to answer."
    if state.frontend.is_unhealthy:
        return "vLLM's /health says that its engine is dead."
    if state.stopped():
        return "A process is stopped."
    if (fruitless := _fruitless_for(state)) >= max(state.limits.suspect_after, FLOWING_PROBE_INTERVAL):
        return f"Requests have come, but nothing has been delivered for {fruitless:.0f} s."
    return sentence_for(holdup, state) if holdup else None


def _fruitless_for(state: FoldState) -> float:
    """Up to the last look at the metrics. Without them, a step beside an engine that delivers may be a dummy batch."""
    seconds = [
        0.0,
        *(
            state.clock.between(each.starved_since, each.starved_at)
            for each in state.engines.values()
            if each.starved_since
        ),
    ]
    for engine in (state.engines[key] for key in state.waits):
        since, requests = undelivered_since(state, engine), engine.demand(state.now)
        if requests is None:
            seconds.append(state.clock.since(max(since, state.delivered_at)))
        elif requests:
            seconds.append(state.clock.between(since, engine.metrics_at))
    return max(seconds)


def _delivers(engine: EngineProgress, state: FoldState) -> bool:
    """The canary's own token does not count, or an idle server would seem to serve half of the time."""
    still_sends = engine.sent_at == state.table_at
    is_recent = state.now - engine.delivered_at <= (2 * FLOWING_PROBE_INTERVAL if still_sends else _RECENT_SECONDS)
    is_the_canary = engine.delivered_after < state.canary.answered_at + TABLE_INTERVAL and engine.pending_since is None
    return is_recent and not is_the_canary


def _steps_for_nobody(engine: EngineProgress, state: FoldState) -> bool:
    waited = state.clock.between(max(undelivered_since(state, engine), engine.writing_since), engine.metrics_at)
    return engine.wrote_at == state.table_at and engine.demand(state.now) == 0 and waited >= state.limits.suspect_after


def _is_idle(key: int, state: FoldState) -> bool:
    """The gauges also read zero in a hang that began on an idle server, so they do not stand in for lost stacks."""
    engine, process = state.engines[key], state.engine_process(key)
    if process and process.readings and state.clock.age(max(process.readings[-1].at, engine.moved_at)) > FRESH_SECONDS:
        return False
    lasts = METRICS_LAST_SECONDS if engine.idle_at == engine.metrics_at else FRESH_SECONDS
    return engine.pending_since is None and state.now - engine.idle_at <= lasts
