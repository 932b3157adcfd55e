"""Judges the front end's task that hands an engine's output to requests.

No stack shows a task. But it also keeps vLLM's metrics, so output that leaves them as they were has not been handled.
"""

import math
from collections.abc import Iterator

from vllm_collectors.intervals import PROBE_INTERVAL, TABLE_INTERVAL
from vllm_collectors.observations import EngineMetrics, Probe, Role, Route
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState, Holdup, Sign, UnhandledOutput
from vllm_watchdog.diagnosis.tracking.allowances import holdup
from vllm_watchdog.diagnosis.tracking.traffic import do_clients_wait
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import PathStage

_WRITES_OF_A_REQUEST = 2  # its token, and the statistics of the step that frees it
_WRITES_OF_A_CALL = 4  # at most. The answer to a call passes the output thread, but not the handler.
_CLIENTS_GIVING_UP = 3


def after_probe(engine: EngineProgress, probe: Probe, state: FoldState) -> EngineProgress:
    traffic, unhandled = state.traffic, engine.unhandled
    if traffic.changed_at == probe.at:
        return replace(engine, unhandled=UnhandledOutput())
    if traffic.ended_at.get(Route.CONTROL) != probe.at:
        return engine
    writes = unhandled.writes - _WRITES_OF_A_CALL * traffic.latest_calls
    left = replace(unhandled, writes=writes) if writes > 0 else UnhandledOutput(idle_at=unhandled.idle_at)
    return replace(engine, unhandled=left)


def after_output(engine: EngineProgress, writes: int, written_after: float, state: FoldState) -> EngineProgress:
    """Counts an engine's writes as unhandled, unless a probe that was quicker than the table has shown them."""
    traffic, unhandled = state.traffic, engine.unhandled
    if written_after <= traffic.ended_at.get(Route.CONTROL, 0.0) + TABLE_INTERVAL:
        writes -= _WRITES_OF_A_CALL * traffic.latest_calls
    if writes <= 0 or written_after <= traffic.changed_at + TABLE_INTERVAL:
        return engine
    if unhandled.since is None or state.now - (unhandled.idle_at or state.now) > 2 * state.limits.stall_after:
        unhandled = UnhandledOutput(since=state.table_at, requests_ended=traffic.requests_ended.get(Route.INFERENCE, 0))
    bursts = unhandled.bursts + (not unhandled.bursts or unhandled.idle_at is not None)
    return replace(engine, unhandled=replace(unhandled, writes=unhandled.writes + writes, bursts=bursts, idle_at=None))


def while_idle(engine: EngineProgress, state: FoldState) -> EngineProgress:
    unhandled = engine.unhandled
    if unhandled.idle_at is None:
        has_finished = engine.idle_at > engine.sent_at
        return replace(engine, unhandled=replace(unhandled, idle_at=state.now)) if has_finished else engine
    # Without a prefix cache, a request that is cancelled before its first token moves no series.
    has_no_prefix_cache = engine.metrics is not None and not engine.metrics.cache_lookups
    was_cancelled = unhandled.bursts == 1 and has_no_prefix_cache and _requests_ended(unhandled, state) > 0
    is_forgotten = was_cancelled and state.now - unhandled.idle_at > state.limits.stall_after
    return replace(engine, unhandled=UnhandledOutput(idle_at=unhandled.idle_at)) if is_forgotten else engine


def find_holdups(state: FoldState) -> Iterator[Holdup]:
    if not state.launch.serves_http or state.is_at_rest:
        return
    for key, engine in state.engines.items():
        if engine.metrics is None or engine.demand(state.now) is None or not state.engine_process(key):
            continue
        if found := _unhandled_since(engine, engine.metrics, state):
            since, is_shown = found
            is_awaited = state.canary.waiting_since is not None or (is_shown and do_clients_wait(state))
            front_ends = state.living(Role.API)
            member = front_ends[0] if len(front_ends) == 1 else None
            sign = Sign.BLOCKED if is_awaited else Sign.UNPROVEN
            yield holdup(state, PathStage.OUTPUT_HANDLER, sign, max(since, state.resumed_at), member)


def _unhandled_since(engine: EngineProgress, metrics: EngineMetrics, state: FoldState) -> tuple[float, bool] | None:
    """Since when output has gone unhandled, and whether nothing healthy looks the same."""
    unhandled = engine.unhandled
    has_caught_up = unhandled.idle_at is not None and engine.metrics_at >= unhandled.idle_at + PROBE_INTERVAL
    has_been_idle = has_caught_up or unhandled.bursts > 1
    if metrics.running and has_been_idle:  # an engine with a running request is never idle
        return state.traffic.changed_at, True
    if unhandled.since is None or engine.metrics_at < unhandled.since + PROBE_INTERVAL:
        return None
    if not has_been_idle:
        return (unhandled.since, True) if _sends_on_in_vain(engine, metrics, state) else None
    if not _was_for_a_request(unhandled, state) or metrics.waiting or _may_step_for_others(state):
        return None
    return unhandled.since, unhandled.bursts > 1 or not _requests_ended(unhandled, state)


def _was_for_a_request(unhandled: UnhandledOutput, state: FoldState) -> bool:
    """Whether the output was a request's. ZeroMQ can signal two with one write, so after a canary one is enough."""
    follows_a_canary = (unhandled.since or 0.0) >= (state.canary.waiting_since or math.inf)
    return unhandled.writes >= _WRITES_OF_A_REQUEST or follows_a_canary


def _sends_on_in_vain(engine: EngineProgress, metrics: EngineMetrics, state: FoldState) -> bool:
    """Whether what it sends must be tokens, and not the statistics of waiting requests or of a cache that it holds."""
    if not state.sends(engine):
        return False
    if metrics.running:
        return _requests_ended(engine.unhandled, state) >= _CLIENTS_GIVING_UP
    return not (metrics.waiting or metrics.cache_usage or state.topology.has_several_engines)


def _may_step_for_others(state: FoldState) -> bool:
    """Whether another front end may feed some engines. One beside those sends news of each wave to the coordinator."""
    with_metrics = sum(engine.metrics is not None for engine in state.engines.values())
    return state.topology.has_several_engines and with_metrics != state.topology.engines


def _requests_ended(unhandled: UnhandledOutput, state: FoldState) -> int:
    return state.traffic.requests_ended.get(Route.INFERENCE, 0) - unhandled.requests_ended
