"""Since when each engine has had work and no progress, and what the evidence shows of it."""

from vllm_collectors.intervals import PROBE_LASTS, STACK_LASTS, TABLE_LASTS
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState, Holdup, Sign, TrackedProcess
from vllm_watchdog.diagnosis.tracking.allowances import holdup, shortest_allowance, suspect_after
from vllm_watchdog.diagnosis.tracking.views import all_views, dated_peer_reports, ranks_in_sight, views_of_engines
from vllm_watchdog.verdict import Activity, PathStage

_TURNING_PROVES_RECOVERY = 10.0
_STILL_ADVANCES_SECONDS = 2.0


def find_waits(state: FoldState) -> dict[int, Holdup]:
    """A holdup for each engine that has work. One whose progress cannot be seen is left out: that is `unknown`."""
    if not state.startup.is_ready or state.is_table_overdue:
        return {}
    return {key: _wait(state, key, engine) for key, engine in state.engines.items() if _is_pending(state, key, engine)}


def allowance_in_force(state: FoldState) -> float:
    """The allowance of the engines that are held up. While none is, the shortest that a stall could get."""
    if held := held_up(state):
        return min(state.waits[key].allowance for key in held)
    return shortest_allowance(state)


def undelivered_since(state: FoldState, engine: EngineProgress) -> float:
    return max(engine.pending_since or state.now, engine.delivered_at, compiled_at(state), state.resumed_at)


def advancing_despite(wait: Holdup, state: FoldState) -> set[int]:
    """The engines, on any node, that went on after this wait began. Those in lockstep stop within moments."""
    since = min(wait.since + state.limits.suspect_after, state.now - min(TABLE_LASTS, wait.allowance / 2))
    return _advanced_since(since, state)


def _advanced_since(since: float, state: FoldState) -> set[int]:
    remote = {key: at - age for report, at in dated_peer_reports(state) for key, age in report.engines_still_for}
    return {key for key, at in (remote | state.moved_at).items() if at >= since}


def held_up(state: FoldState) -> set[int]:
    return {key for key, wait in state.waits.items() if state.held_for(wait) >= suspect_after(state, key)}


def has_recovered(engine: EngineProgress, since: float, *, turning_counts: bool = True) -> bool:
    has_turned = engine.turned_at - max(engine.turning_since, since) >= _TURNING_PROVES_RECOVERY
    return max(engine.delivered_at, engine.idle_at) > since or (has_turned and turning_counts)


def _is_pending(state: FoldState, key: int, engine: EngineProgress) -> bool:
    """Whether it has work, by a look so recent that progress would have shown."""
    has_table = state.engine_process(key) is not None and state.now - state.table_at <= TABLE_LASTS
    is_watched = has_table or _has_metrics(state, engine)
    return is_watched and engine.pending_since is not None and state.now - engine.pending_seen_at <= STACK_LASTS


def _has_metrics(state: FoldState, engine: EngineProgress) -> bool:
    return engine.metrics is not None and state.now - engine.metrics_at <= PROBE_LASTS


def _wait(state: FoldState, key: int, engine: EngineProgress) -> Holdup:
    process = state.engine_process(key)
    since = max(undelivered_since(state, engine), engine.turned_at)
    reading = process.reading(state.now) if process else None
    if reading and reading.task is Task.UTILITY:
        return holdup(state, PathStage.RANKS, Sign.UTILITY_CALL, max(since, state.startup.advanced_at))
    if fruitless := _fruitless_wait(state, engine):
        return fruitless
    is_advancing = since >= state.table_at > 0  # so no allowance matters yet
    sign = Sign.STEP if is_advancing else _sign_of_step(state, key, process)
    return holdup(state, PathStage.RANKS, sign, since, pace=engine.pace)


def _sign_of_step(state: FoldState, key: int, process: TrackedProcess | None) -> Sign:
    views = views_of_engines(state, [key])
    if any(view.activity is Activity.COMPILING for view in views):
        return Sign.COMPILING
    if any(view.is_device_computing for view in views):
        return Sign.COMPUTING
    counts_steps = process is not None and process.signals_steps and process.process.main_writes is not None
    if not (counts_steps or _has_metrics(state, state.engines[key])):
        return Sign.UNSEEN
    return Sign.STANDSTILL if state.limits.learns_pace and _does_nothing_compute(state, views) else Sign.STEP


def _fruitless_wait(state: FoldState, engine: EngineProgress) -> Holdup | None:
    """Requests wait, and the engine's loop turns without serving them."""
    since = undelivered_since(state, engine)
    metrics = engine.metrics if _has_metrics(state, engine) else None
    if metrics and metrics.waiting_for_remote_cache and not metrics.running:
        return holdup(state, PathStage.SCHEDULER, Sign.REMOTE_CACHE, since)
    if engine.queued_since:
        since = min(since, max(engine.queued_since, compiled_at(state), state.resumed_at))
    if metrics:
        # The prefill of a model whose cache does not grow shows nothing but the statistics that each step sends.
        is_asked, may_prefill = bool(engine.demand(state.now)), metrics.running > 0 and engine.sent_at > since
    else:
        is_asked, may_prefill = state.canary.waiting_since is not None and len(state.engines) == 1, True
    if not is_asked or state.now - engine.turned_at >= state.limits.stall_after:
        return None
    wait = holdup(state, PathStage.SCHEDULER, Sign.MAY_PREFILL if may_prefill else Sign.TURNING, since)
    return wait if state.held_for(wait) >= wait.allowance else None


def _does_nothing_compute(state: FoldState, own: list[ProcessView]) -> bool:
    """Whether these all stand still, and so does every engine that they may be in lockstep with."""
    if state.topology.ranks is None or ranks_in_sight(state) < state.topology.ranks:
        return False
    advancing = _advanced_since(state.now - _STILL_ADVANCES_SECONDS, state)
    others = (view for view in all_views(state) if view.engine not in advancing)
    return all(view.is_at_a_standstill for view in (*own, *others) if view.role in (Role.ENGINE, Role.WORKER))


def compiled_at(state: FoldState) -> float:
    """When a compile last advanced, on this node or a peer."""
    reports = dated_peer_reports(state)
    peers = (at - each.quiet_for for each, at in reports for view in each.views if view.activity is Activity.COMPILING)
    return max([state.startup.compiled_at, *peers])
