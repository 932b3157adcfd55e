"""Decides how often the processes are listed and vLLM's port is asked, and when a canary is sent."""

from vllm_collectors.intervals import (
    CALM_TABLE_INTERVAL,
    FIRST_LOOK,
    FLOWING_PROBE_INTERVAL,
    IDLE_PROBE_INTERVAL,
    PROBE_INTERVAL,
    TABLE_INTERVAL,
    TABLE_LASTS,
    URGENT_INTERVAL,
)
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState
from vllm_watchdog.diagnosis.tracking.exits import is_going_down
from vllm_watchdog.verdict import State

CANARY_AFTER = 10.0
_AFTER_A_REFUSAL_SECONDS = 60.0


def table_interval(state: FoldState, judged: State, *, is_urgent: bool) -> float:
    """How often to list the processes: seldom while all is steady and the allowance is long."""
    has_time = not state.limits.learns_pace and state.limits.stall_after >= 5 * CALM_TABLE_INTERVAL
    is_settled = state.now - max(state.life_seen_at, state.startup.ready_at) >= FIRST_LOOK
    # One that has just written, and is not known to have work, may have begun a step that never ends.
    is_steady = all(
        _sends(each, state) if each.pending_since else each.wrote_at < state.table_at for each in state.engines.values()
    )
    needs_a_look = is_urgent or any(each.tables_without_its_loop for each in state.living(Role.API))
    is_calm = has_time and is_settled and is_steady and not needs_a_look and _is_healthy(state, judged)
    return CALM_TABLE_INTERVAL if is_calm else TABLE_INTERVAL


def probe_interval(state: FoldState, judged: State, *, is_urgent: bool) -> float:
    """How often to ask the port: seldom only while the process table would soon show whatever a probe could."""
    if is_urgent:
        return URGENT_INTERVAL
    front_ends = state.living(Role.API)
    are_loops_shown = bool(front_ends) and all(each.has_shown_epoll for each in front_ends)
    if not (are_loops_shown and _is_healthy(state, judged) and state.now - state.table_at <= TABLE_LASTS):
        return PROBE_INTERVAL
    engines = state.engines.values()
    are_metrics_behind = not state.is_at_rest and any(each.is_ahead_of_its_metrics for each in engines)
    if judged is not State.SERVING and not are_metrics_behind and _has_nothing_run_since_the_probe(state):
        return IDLE_PROBE_INTERVAL
    at_work = [each for each in engines if each.pending_since or _sends(each, state)]
    is_flowing = all(_sends(each, state) and each.delivered_at >= each.metrics_at > 0 for each in at_work)
    return FLOWING_PROBE_INTERVAL if at_work and is_flowing else PROBE_INTERVAL


def _is_healthy(state: FoldState, judged: State) -> bool:
    has_doubts = state.holdups or state.exits() or state.stop_at or any(each.is_loop_away for each in state.living())
    return judged in (State.IDLE, State.SLEEPING, State.SERVING) and not has_doubts


def _sends(engine: EngineProgress, state: FoldState) -> bool:
    return engine.sent_at == state.table_at


def _has_nothing_run_since_the_probe(state: FoldState) -> bool:
    engines = [state.engine_process(key) for key in state.engines]
    answered_at = state.frontend.answered_at
    return bool(engines) and all(each and each.still_since and each.still_since <= answered_at for each in engines)


def may_canary_wait(state: FoldState) -> bool:
    is_leaving = state.stop_at is not None or is_going_down(state) or state.frontend.closed_since is not None
    return state.limits.sends_canaries and state.startup.is_ready and not (is_leaving or state.is_at_rest)


def is_canary_due(state: FoldState) -> bool:
    canary, now = state.canary, state.now
    if not may_canary_wait(state) or canary.waiting_since is not None or state.waits:
        return False
    quiet_since = max(state.delivered_at, canary.asked_for_at, state.startup.ready_at)
    if now - quiet_since < CANARY_AFTER or now - canary.refused_at < _AFTER_A_REFUSAL_SECONDS:
        return False
    # Only a probe shows a pause, so there must have been one since any engine last ran.
    engines, answered_at = state.living(Role.ENGINE), state.frontend.answered_at
    if engines and all(each.still_since for each in engines):
        return all((each.still_since or now) <= answered_at for each in engines)
    return now - answered_at <= PROBE_INTERVAL + CALM_TABLE_INTERVAL
