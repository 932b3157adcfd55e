"""For how long each engine has had work and no progress, and how long that may last."""

from vllm_collectors.intervals import FLOWING_PROBE_INTERVAL, PROBE_INTERVAL
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, EngineProgress, FoldState, Wait
from vllm_watchdog.diagnosis.tracking.pace import standstill_allowance, step_allowance
from vllm_watchdog.diagnosis.tracking.views import all_views, dated_peer_reports, ranks_in_sight, views_of_engines
from vllm_watchdog.verdict import Activity, Kind

_VERY_SLOW_ALLOWANCES = 5
# Progress since the last look would go unseen, so a verdict needs a recent one.
_CURRENT_SECONDS = 2 * PROBE_INTERVAL
_TURNING_PROVES_RECOVERY = 10.0
_STILL_ADVANCES_SECONDS = 2.0


def find_waits(state: FoldState) -> dict[int, Wait]:
    """Engines whose progress cannot be seen are left out: that is `unknown`."""
    if not state.startup.is_ready or state.is_table_overdue:
        return {}
    return {key: _wait(state, key, engine) for key, engine in state.engines.items() if _is_pending(state, key, engine)}


def moved_at(state: FoldState) -> dict[int, float]:
    """When each of this node's engines last turned or delivered."""
    return {key: each.moved_at for key, each in state.engines.items()}


def suspect_after(state: FoldState, key: int) -> float:
    """Under half of the shortest allowance that may apply, so that the evidence is in by then."""
    shortest = standstill_allowance(state.engines[key].pace, state.limits)
    return min(state.limits.suspect_after, 0.4 * shortest) if shortest else state.limits.suspect_after


def allowance_in_force(state: FoldState) -> float:
    """Of the engines that are held up. While none is, the shortest that a stall could get."""
    if held := held_up(state):
        return min(state.waits[key].allowance for key in held)
    return shortest_allowance(state)


def shortest_allowance(state: FoldState) -> float:
    limits, paces = state.limits, [engine.pace for engine in state.engines.values()]
    allowances = (standstill_allowance(pace, limits) or step_allowance(pace, limits) for pace in paces)
    return min(allowances, default=limits.stall_after)


def undelivered_since(state: FoldState, engine: EngineProgress) -> float:
    return max(engine.pending_since or state.now, engine.delivered_at, compiled_at(state), state.resumed_at)


def advancing_despite(wait: Wait, state: FoldState) -> set[int]:
    """The engines, on any node, that went on after this wait began. Those in lockstep stop within moments."""
    since = min(wait.since + state.limits.suspect_after, state.now - min(_CURRENT_SECONDS, wait.allowance / 2))
    return _advanced_since(since, state)


def _advanced_since(since: float, state: FoldState) -> set[int]:
    remote = {key: at - age for report, at in dated_peer_reports(state) for key, age in report.engines_still_for}
    return {key for key, at in (remote | moved_at(state)).items() if at >= since}


def held_up(state: FoldState) -> set[int]:
    return {key for key, wait in state.waits.items() if state.clock.since(wait.since) >= suspect_after(state, key)}


def has_recovered(engine: EngineProgress, since: float, *, turning_counts: bool = True) -> bool:
    has_turned = engine.turned_at - max(engine.turning_since, since) >= _TURNING_PROVES_RECOVERY
    return max(engine.delivered_at, engine.idle_at) > since or (has_turned and turning_counts)


def _is_pending(state: FoldState, key: int, engine: EngineProgress) -> bool:
    has_table = state.engine_process(key) is not None and state.now - state.table_at <= _CURRENT_SECONDS
    is_watched = has_table or _has_metrics(state, engine)
    return is_watched and engine.pending_since is not None and state.now - engine.pending_seen_at <= FRESH_SECONDS


def _has_metrics(state: FoldState, engine: EngineProgress) -> bool:
    return engine.metrics is not None and state.now - engine.metrics_at <= FLOWING_PROBE_INTERVAL + PROBE_INTERVAL


def _wait(state: FoldState, key: int, engine: EngineProgress) -> Wait:
    """Every allowance of an engine's steps is chosen here."""
    now, slow, process = state.now, state.limits.slow, state.engine_process(key)
    since = max(undelivered_since(state, engine), engine.turned_at)
    reading = process.reading(now) if process else None
    if reading and reading.task is Task.UTILITY:
        return Wait(max(since, state.startup.advanced_at), _VERY_SLOW_ALLOWANCES * slow)
    if fruitless := _fruitless_wait(state, engine):
        return fruitless
    if since >= state.table_at > 0:  # it advances, so no allowance matters yet
        return Wait(since, step_allowance(engine.pace, state.limits), is_a_step=True)
    views = views_of_engines(state, [key])
    if any(view.activity is Activity.COMPILING for view in views):
        return Wait(since, slow, Kind.COMPILE_HANG)
    counts_steps = process is not None and process.signals_steps and process.process.main_writes is not None
    if any(view.is_device_computing for view in views) or not (_has_metrics(state, engine) or counts_steps):
        return Wait(since, slow, is_a_step=True)
    is_a_standstill = state.limits.learns_pace and _does_nothing_compute(state, views)
    shortest = standstill_allowance(engine.pace, state.limits) if is_a_standstill else None
    allowance = shortest or step_allowance(engine.pace, state.limits)
    return Wait(since, allowance, is_a_step=True, is_a_standstill=is_a_standstill)


def _fruitless_wait(state: FoldState, engine: EngineProgress) -> Wait | None:
    """Requests wait, and the engine's loop turns without serving them."""
    since, slow = undelivered_since(state, engine), state.limits.slow
    metrics = engine.metrics if _has_metrics(state, engine) else None
    if metrics and metrics.waiting_for_remote_cache and not metrics.running:
        return Wait(since, slow, Kind.KV_TRANSFER_STALL, is_turning=True)
    if engine.starved_since:
        since = min(since, max(engine.starved_since, compiled_at(state), state.resumed_at))
    is_turning = state.now - engine.turned_at < state.limits.stall_after
    if metrics:
        # The prefill of a model whose cache does not grow shows nothing but the statistics that each step sends.
        is_asked, may_prefill = bool(engine.demand(state.now)), metrics.running > 0 and engine.sent_at > since
    else:
        is_asked, may_prefill = state.canary.waiting_since is not None and len(state.engines) == 1, True
    allowance = _VERY_SLOW_ALLOWANCES * slow if may_prefill else slow
    return (
        Wait(since, allowance, is_turning=True)
        if is_asked and is_turning and state.clock.since(since) >= allowance
        else None
    )


def _does_nothing_compute(state: FoldState, own: list[ProcessView]) -> bool:
    """An engine in lockstep may be waiting for another that computes, unless that one goes on by itself."""
    if state.topology.ranks is None or ranks_in_sight(state) < state.topology.ranks:
        return False
    advancing = _advanced_since(state.now - _STILL_ADVANCES_SECONDS, state)
    others = (
        view for view in all_views(state) if view.role in (Role.ENGINE, Role.WORKER) and view.engine not in advancing
    )
    return all(view.is_at_a_standstill for view in (*own, *others))


def compiled_at(state: FoldState) -> float:
    peers = (
        at - report.quiet_for
        for report, at in dated_peer_reports(state)
        if any(view.activity is Activity.COMPILING for view in report.views)
    )
    return max([state.startup.compiled_at, *peers])
