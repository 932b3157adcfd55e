"""For how long each engine has had work and no progress, and how long that may last."""

from dataclasses import dataclass

from vllm_collectors.intervals import PROBE_INTERVAL
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, EngineProgress, FoldState
from vllm_watchdog.diagnosis.tracking.progress import demand
from vllm_watchdog.diagnosis.tracking.views import dated_peer_reports, views_of_engines
from vllm_watchdog.verdict import Activity, Kind

_UTILITY_ALLOWANCES = 5
# Progress since the last look would go unseen, so a verdict needs a recent one.
_CURRENT_SECONDS = 2 * PROBE_INTERVAL
_TURNING_PROVES_RECOVERY = 10.0


@dataclass(frozen=True, slots=True)
class Wait:
    since: float
    allowance: float
    kind: Kind = Kind.ENGINE_STALL
    is_turning: bool = False  # the loop goes round, but delivers nothing


def waits(state: FoldState) -> dict[int, Wait]:
    """Engines whose progress cannot be seen are left out: that is `unknown`."""
    if not state.startup.is_ready:
        return {}
    return {key: _wait(state, key, engine) for key, engine in state.engines.items() if _is_pending(state, key, engine)}


def moved_at(state: FoldState) -> dict[int, float]:
    """When each of this node's engines last turned or delivered."""
    return {key: max(each.delivered_at, each.turned_at) for key, each in state.engines.items()}


def advancing_despite(wait: Wait, state: FoldState) -> set[int]:
    """The engines, on any node, that went on after this wait began. Those in lockstep stop within moments."""
    remote = {key: at - age for report, at in dated_peer_reports(state) for key, age in report.engines_still_for}
    since = min(wait.since + state.limits.suspect_after, state.now - _CURRENT_SECONDS)
    return {key for key, at in (remote | moved_at(state)).items() if at >= since}


def held_up(state: FoldState) -> set[int]:
    return {key for key, wait in waits(state).items() if state.waited(wait.since) >= state.limits.suspect_after}


def has_recovered(engine: EngineProgress, since: float, *, turning_counts: bool = True) -> bool:
    has_turned = engine.turned_at - max(engine.turning_since, since) >= _TURNING_PROVES_RECOVERY
    return max(engine.delivered_at, engine.idle_at) > since or (has_turned and turning_counts)


def _is_pending(state: FoldState, key: int, engine: EngineProgress) -> bool:
    has_table = state.engine_process(key) is not None and state.now - state.table_at <= _CURRENT_SECONDS
    is_watched = has_table or _has_metrics(state, engine)
    return is_watched and engine.pending_since is not None and state.now - engine.pending_seen_at <= FRESH_SECONDS


def _has_metrics(state: FoldState, engine: EngineProgress) -> bool:
    return engine.metrics is not None and state.now - engine.metrics_at <= _CURRENT_SECONDS


def _wait(state: FoldState, key: int, engine: EngineProgress) -> Wait:
    """Every allowance while serving is chosen here."""
    now, limits, process = state.now, state.limits, state.engine_process(key)
    undelivered_since = max(engine.pending_since or now, engine.delivered_at, _compiled_at(state), _resumed_at(state))
    since = max(undelivered_since, engine.turned_at)
    slow = max(limits.startup_stall_after, limits.stall_after)
    reading = process.reading(now) if process else None
    if reading and reading.task is Task.UTILITY:
        return Wait(max(since, state.startup.advanced_at), _UTILITY_ALLOWANCES * slow)
    views = views_of_engines(state, [key])
    if any(view.activity is Activity.COMPILING for view in views):
        return Wait(since, slow, Kind.COMPILE_HANG)
    metrics = engine.metrics if _has_metrics(state, engine) else None
    if metrics and demand(engine, now):
        if metrics.waiting_for_remote_cache and not metrics.running:
            return Wait(undelivered_since, slow, Kind.KV_TRANSFER_STALL, is_turning=True)
        if state.waited(undelivered_since) >= slow and now - engine.turned_at < limits.stall_after:
            return Wait(undelivered_since, slow, is_turning=True)
    if any(view.is_device_computing for view in views):
        return Wait(since, slow)
    counts_steps = process is not None and process.signals_steps and process.process.main_writes is not None
    return Wait(since, limits.stall_after if metrics or counts_steps else slow)


def _resumed_at(state: FoldState) -> float:
    return max((member.resumed_at for member in state.living() if not member.stopped_since), default=0.0)


def _compiled_at(state: FoldState) -> float:
    peers = (
        at - report.quiet_for
        for report, at in dated_peer_reports(state)
        if any(view.activity is Activity.COMPILING for view in report.views)
    )
    return max([state.startup.compiled_at, *peers])
