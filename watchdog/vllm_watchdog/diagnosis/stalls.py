"""A stall while serving: work pending and nothing advancing."""

from dataclasses import dataclass, replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.blame import blame
from vllm_watchdog.diagnosis.frames import Task
from vllm_watchdog.diagnosis.memory import FRESH_SECONDS, Basis, Case, Engine, Memory
from vllm_watchdog.diagnosis.progress import demand
from vllm_watchdog.diagnosis.views import all_views, dated_peer_reports
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Activity, Confidence, Culprit, Evidence, Finding, Kind, Phase

UNDELIVERED = "undelivered"
_UTILITY_ALLOWANCES = 5
# Progress since the last look would go unseen, so a verdict needs a recent one.
_CURRENT_SECONDS = 4.0
_TURNING_PROVES_RECOVERY = 10.0


@dataclass(frozen=True, slots=True)
class Wait:
    """For how long an engine has had work and no progress, and how long that may last."""

    since: float
    allowance: float
    kind: Kind = Kind.ENGINE_STALL
    is_turning: bool = False


def waits(memory: Memory) -> dict[int, Wait]:
    """Engines whose progress cannot be seen are left out: that is `unknown`."""
    found = {key: _wait(memory, key, engine) for key, engine in memory.engines.items()}
    return {key: wait for key, wait in found.items() if wait} if memory.startup.is_ready else {}


def find_stall(memory: Memory) -> Case | None:
    pending = waits(memory)
    overdue = [wait for wait in pending.values() if memory.waited(wait.since) >= wait.allowance]
    if not overdue:
        return None
    wait = min(overdue, key=lambda each: each.since)
    seconds = memory.now - wait.since
    # Engines in lockstep stop within moments of each other, and are judged together.
    keys = tuple(key for key, each in pending.items() if memory.now - each.since >= memory.limits.suspect_after)
    finding = _undelivered(memory, keys, wait, seconds) if wait.is_turning else _stuck(memory, keys, wait, seconds)
    finding = replace(finding, evidence=(*finding.evidence, *_gauges(memory, keys, seconds)))
    return Case(finding=finding, basis=Basis.STALL, began_at=wait.since, engines=keys)


def has_recovered(engine: Engine, since: float, *, turning_counts: bool = True) -> bool:
    has_turned = engine.turned_at - max(engine.turning_since, since) >= _TURNING_PROVES_RECOVERY
    return max(engine.delivered_at, engine.idle_at) > since or (has_turned and turning_counts)


def _wait(memory: Memory, key: int, engine: Engine) -> Wait | None:
    now, limits, process = memory.now, memory.limits, memory.engine_process(key)
    has_metrics = engine.metrics is not None and now - engine.metrics_at <= _CURRENT_SECONDS
    has_table = process is not None and now - memory.table_at <= _CURRENT_SECONDS
    if engine.pending_since is None or now - engine.pending_seen_at > FRESH_SECONDS or not (has_metrics or has_table):
        return None
    resumed_at = max((member.resumed_at for member in memory.living() if not member.stopped_since), default=0.0)
    undelivered_since = max(engine.pending_since, engine.delivered_at, _compiled_at(memory), resumed_at)
    since = max(undelivered_since, engine.turned_at)
    reading = process.reading(now) if process else None
    slow = max(limits.startup_stall_after, limits.stall_after)
    if reading and reading.task is Task.UTILITY:
        return Wait(max(since, memory.startup.advanced_at), _UTILITY_ALLOWANCES * slow)
    if _is_compiling(memory, key):
        return Wait(since, slow, Kind.COMPILE_HANG)
    if engine.metrics and has_metrics and demand(engine, now):
        if engine.metrics.waiting_for_remote_cache and not engine.metrics.running:
            return Wait(undelivered_since, slow, Kind.KV_TRANSFER_STALL, is_turning=True)
        if memory.waited(undelivered_since) >= slow and now - engine.turned_at < limits.stall_after:
            return Wait(undelivered_since, slow, is_turning=True)
    counts_steps = process is not None and process.signals_steps and process.process.main_writes is not None
    return Wait(since, limits.stall_after if has_metrics or counts_steps else slow)


def _compiled_at(memory: Memory) -> float:
    peers = (
        at - report.quiet_for
        for report, at in dated_peer_reports(memory)
        if any(view.activity is Activity.COMPILING for view in report.views)
    )
    return max([memory.startup.compiled_at, *peers])


def _is_compiling(memory: Memory, key: int) -> bool:
    return any(view.activity is Activity.COMPILING and view.engine in (key, None) for view in all_views(memory))


def _stuck(memory: Memory, keys: tuple[int, ...], wait: Wait, seconds: float) -> Finding:
    everyone = [view for view in all_views(memory) if view.role in (Role.ENGINE, Role.WORKER)]
    group = [view for view in everyone if view.engine in keys or view.engine is None]
    launch = memory.launch
    # An engine out of sight may be the one that these wait for.
    unseen_engines = max(0, launch.data_parallel - sum(view.role is Role.ENGINE for view in everyone))
    found = blame(group, launch.ranks_per_engine * (len(keys) + unseen_engines), seconds)
    is_one_of_several = len(keys) == 1 and keys[0] >= 0 and len(memory.engines) > 1
    subject = f"Engine {keys[0]}" if is_one_of_several else "The engine"
    return Finding(
        kind=wait.kind,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY if found.summary else Confidence.POSSIBLE,
        summary=found.summary or f"{subject} has had requests and made no progress for {seconds:.0f} s.",
        culprit=found.culprit,
        evidence=found.evidence,
        advice=advice_for(wait.kind),
        cause=found.cause,
    )


def _undelivered(memory: Memory, keys: tuple[int, ...], wait: Wait, seconds: float) -> Finding:
    is_remote = wait.kind is Kind.KV_TRANSFER_STALL
    problem = "Requests have waited for a remote KV cache" if is_remote else "The engine has run without any output"
    return Finding(
        kind=wait.kind,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY,
        summary=f"{problem} for {seconds:.0f} s.",
        culprit=Culprit(engine=keys[0]) if len(keys) == 1 and len(memory.engines) > 1 and not is_remote else None,
        advice=advice_for(wait.kind),
        cause=UNDELIVERED,
    )


def _gauges(memory: Memory, keys: tuple[int, ...], seconds: float) -> list[Evidence]:
    return [
        Evidence(
            "metrics",
            f"Engine {key}: {metrics.running:.0f} running and {metrics.waiting:.0f} waiting at its last step; "
            f"token counters and cache usage flat for {seconds:.0f} s",
        )
        for key in keys[:4]
        if (metrics := memory.engines[key].metrics)
    ]
