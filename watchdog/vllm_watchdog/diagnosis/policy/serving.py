"""The state of a server that is ready and has no incident. Healthy needs evidence."""

from vllm_collectors.intervals import (
    FIRST_LOOK,
    FLOWING_PROBE_INTERVAL,
    IDLE_PROBE_LASTS,
    STACK_LASTS,
    TABLE_INTERVAL,
    TABLE_LASTS,
)
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.blame.path import sentence_for
from vllm_watchdog.diagnosis.policy import inherited
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState
from vllm_watchdog.diagnosis.tracking.peers import does_group_deliver, is_group_untroubled
from vllm_watchdog.diagnosis.tracking.views import view
from vllm_watchdog.diagnosis.tracking.waits import held_up, undelivered_since
from vllm_watchdog.verdict import Activity, State


def state_while_serving(state: FoldState) -> tuple[State, str]:
    if doubt := _doubt(state):
        return State.SUSPECT, doubt
    now, engines = state.now, state.engines.values()
    if any(_delivers(engine, state) for engine in engines):
        return State.SERVING, "vLLM is serving."
    if state.waits and all(_steps_for_nobody(state.engines[key], state) for key in state.waits):
        return State.IDLE, "vLLM has no request. Its engine keeps stepping, as it does beside other engines."
    if state.waits or any(now - each.turned_at <= TABLE_LASTS and each.idle_at < each.turned_at for each in engines):
        return State.SERVING, "vLLM is at work on a request."
    if engines and all(_is_idle(key, state) for key in state.engines):
        if all(each.metrics and each.metrics.asleep for each in engines):
            return State.SLEEPING, "vLLM is asleep."
        paused = "vLLM is idle, and may be paused." if state.traffic.is_pause_presumed else "vLLM is paused."
        return State.IDLE, paused if state.traffic.paused_at else "vLLM is idle and ready."
    if not engines and (judged := _state_of_workers(state)):
        return judged, "This node runs workers only. The watchdog beside the engine judges their progress."
    if now - state.canary.answered_at <= IDLE_PROBE_LASTS:
        return State.SERVING, "vLLM answers the canary."
    return State.UNKNOWN, "vLLM is running, but its progress cannot be seen."


def _state_of_workers(state: FoldState) -> State | None:
    """Judges a node with no engine. A rank at work may be stuck, so only news of output shows that it serves."""
    ranks = state.living(Role.WORKER)
    if not ranks:
        return None
    if does_group_deliver(state):
        return State.SERVING
    are_idle = all(view(rank, state).activity is Activity.IDLE for rank in ranks)
    is_current = is_group_untroubled(state) or all(rank.reading(state.now) for rank in ranks)
    return State.IDLE if are_idle and is_current else State.UNKNOWN


def _doubt(state: FoldState) -> str | None:
    """Why the server is suspect, if it is. Only one that was seen healthy gets a few seconds for its first output."""
    is_first_look = state.now - state.life_seen_at < FIRST_LOOK and not state.delivered_at
    patience = TABLE_INTERVAL if is_first_look else state.limits.suspect_after
    holdup = next((each for each in state.holdups if state.clock.since(each.since) >= patience), None)
    if holdup and holdup.stage:
        return sentence_for(holdup, state)
    if held := state.waits.keys() if is_first_look else held_up(state):
        quiet = state.lasted(min(state.waits[key].since for key in held))
        return f"Work is pending and nothing has advanced for {quiet:.0f} s."
    if is_first_look and not state.is_at_rest and any(each.is_ahead_of_its_metrics for each in state.engines.values()):
        return "vLLM's metrics do not match what its engine does, so output may not be getting out."
    if inherited.is_unrefuted(state):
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
    """How long requests have had no output. Without metrics, a step beside an engine that delivers may be a dummy."""
    seconds = [
        0.0,
        *(
            state.clock.between(each.queued_since, each.queued_seen_at)
            for each in state.engines.values()
            if each.queued_since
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
    """Whether its output has just got out. The canary's does not count, or an idle server would seem to serve."""
    still_sends = engine.sent_at == state.table_at
    is_recent = state.now - engine.delivered_at <= (2 * FLOWING_PROBE_INTERVAL if still_sends else TABLE_LASTS)
    is_the_canary = engine.delivered_after < state.canary.answered_at + TABLE_INTERVAL and engine.pending_since is None
    return is_recent and not is_the_canary


def _steps_for_nobody(engine: EngineProgress, state: FoldState) -> bool:
    waited = state.clock.between(max(undelivered_since(state, engine), engine.writing_since), engine.metrics_at)
    return engine.wrote_at == state.table_at and engine.demand(state.now) == 0 and waited >= state.limits.suspect_after


def _is_idle(key: int, state: FoldState) -> bool:
    """Whether the engine waits for work. Gauges do not stand in for lost stacks: a hang can leave them at zero."""
    engine, process = state.engines[key], state.engine_process(key)
    if process and process.readings and state.clock.age(max(process.readings[-1].at, engine.moved_at)) > STACK_LASTS:
        return False
    lasts = IDLE_PROBE_LASTS if engine.idle_at == engine.metrics_at else STACK_LASTS
    return engine.pending_since is None and state.now - engine.idle_at <= lasts
