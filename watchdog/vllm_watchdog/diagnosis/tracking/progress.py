"""Tracks the two halves of a stall for each engine: is work pending, and is anything advancing?"""

from dataclasses import replace

from vllm_collectors.observations import EngineMetrics, Probe, Role
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, Engine, Member, Memory

# Writes further apart than this are strays, such as vLLM's warning each minute.
_MAX_WRITE_GAP = 30.0
_WRITES_OF_A_LINE = 2  # unbuffered, its text and its newline
_NOTIFICATION_BYTES = 8  # a step signals through an eventfd


def absorb_probe(memory: Memory, probe: Probe) -> Memory:
    engines = dict(memory.engines)
    for metrics in probe.engines:
        if metrics.engine in memory.topology.departed_engines:  # its series stay, frozen
            continue
        engine = engines.get(metrics.engine, Engine())
        if engine.metrics and _moved(engine.metrics, metrics):
            engine = _delivered(engine, after=engine.metrics_at, at=probe.at)
        engines[metrics.engine] = replace(engine, metrics=metrics, metrics_at=probe.at)
    return replace(memory, engines=engines)


def count_writes(before: Memory, memory: Memory) -> Memory:
    engines = dict(memory.engines)
    gap = min(_MAX_WRITE_GAP, memory.limits.stall_after)
    for member in memory.living(Role.ENGINE):
        if (old := before.members.get(member.pid)) is None:
            continue
        key = member.engine_key
        engine = engines.get(key, Engine())
        has_output = _rose(old.process.output_writes, member.process.output_writes)
        if has_output and engine.output_streak_began is not None:
            engine = _delivered(engine, after=engine.output_streak_began, at=memory.table_at)
        if has_output or (_rose(old.process.main_writes, member.process.main_writes) and not _only_logged(old, member)):
            if memory.table_at - engine.wrote_at <= gap:
                engine = _turned(engine, memory.table_at, gap)
            engine = replace(engine, wrote_at=memory.table_at)
        engines[key] = replace(engine, output_streak_began=before.table_at if has_output else None)
    return replace(memory, engines=engines)


def compare_stages(memory: Memory, pid: int) -> Memory:
    member = memory.members.get(pid)
    if member is None or member.role not in (Role.ENGINE, Role.WORKER) or len(member.readings) < 2:
        return memory
    earlier, later = member.readings[-2:]
    key = member.engine_key
    if key not in memory.engines or None in (earlier.stage, later.stage) or earlier.stage == later.stage:
        return memory
    # The move may have come just after the earlier sample, and been the last.
    engine = _turned(memory.engines[key], earlier.at, min(_MAX_WRITE_GAP, memory.limits.stall_after))
    return replace(memory, engines={**memory.engines, key: engine})


def judge_pending(memory: Memory) -> Memory:
    processes = {member.engine_key: member for member in memory.living(Role.ENGINE)}
    engines = {
        key: _with_pending(memory.engines.get(key, Engine()), processes.get(key), memory.now)
        for key in sorted({*memory.engines, *processes})
    }
    return replace(memory, engines=engines)


def demand(engine: Engine, now: float) -> float | None:
    if engine.metrics is None or now - engine.metrics_at > FRESH_SECONDS:
        return None
    return engine.metrics.running + engine.metrics.waiting


def _with_pending(engine: Engine, process: Member | None, now: float) -> Engine:
    reading = process.reading(now) if process else None
    requests = demand(engine, now)
    if reading and reading.task is Task.IDLE and reading.at < engine.turned_at and requests:
        reading = None  # it has worked since
    # The stack outranks the gauges, which freeze in a hang and may count paused requests.
    if reading and reading.task in (Task.STEP, Task.UTILITY):
        return _pending(engine, reading.at)
    if reading and (reading.task is Task.IDLE or requests is None):
        return replace(engine, pending_since=None, idle_at=reading.at)
    if requests and engine.metrics and not engine.metrics.asleep:
        return _pending(engine, engine.metrics_at)
    # Gauges of zero cannot clear a hang from idle that a stack has shown.
    was_seen_in_step = process and process.readings and process.readings[-1].task in (Task.STEP, Task.UTILITY)
    if requests is not None and not (was_seen_in_step and engine.delivered_at < engine.pending_seen_at):
        return replace(engine, pending_since=None, idle_at=engine.metrics_at)
    return engine


def _pending(engine: Engine, at: float) -> Engine:
    return replace(engine, pending_since=engine.pending_since or at, pending_seen_at=max(at, engine.pending_seen_at))


def _delivered(engine: Engine, *, after: float, at: float) -> Engine:
    return replace(
        engine, delivered_after=max(after, engine.delivered_after), delivered_at=max(at, engine.delivered_at)
    )


def _turned(engine: Engine, at: float, gap: float) -> Engine:
    since = engine.turning_since if at - engine.turned_at <= gap / 2 else at
    return replace(engine, turning_since=since, turned_at=max(at, engine.turned_at))


def _moved(old: EngineMetrics, new: EngineMetrics) -> bool:
    return (old.tokens, old.cache_usage) != (new.tokens, new.cache_usage)


def _only_logged(old: Member, new: Member) -> bool:
    """At DEBUG a waiting engine logs a line every 5 s. That is text in one or two writes, and no answer woke it."""
    was, now = old.process, new.process
    writes = (now.main_writes or 0) - (was.main_writes or 0)
    is_text = (now.main_bytes_written or 0) - (was.main_bytes_written or 0) > writes * _NOTIFICATION_BYTES
    return new.signals_steps and writes <= _WRITES_OF_A_LINE and is_text and now.main_reads == was.main_reads


def _rose(old: int | None, new: int | None) -> bool:
    return old is not None and new is not None and new > old
