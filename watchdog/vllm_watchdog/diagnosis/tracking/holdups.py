"""Finds the stages of a request's path, outside the engine's steps, that are not waiting for work.

A thread shows in a stack. The output handler is a task, which no stack shows, so it is judged by what goes into it
and what comes out. Each holdup makes the server `suspect`. Only one with an allowance can become an incident.
"""

from collections.abc import Iterator

from vllm_collectors.intervals import PROBE_INTERVAL, TABLE_INTERVAL
from vllm_collectors.observations import Role, Route
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import (
    FRESH_SECONDS,
    EngineProgress,
    FoldState,
    Holdup,
    TrackedProcess,
    TrackedThread,
)
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.diagnosis.tracking.progress import demand
from vllm_watchdog.diagnosis.tracking.traffic import do_clients_wait
from vllm_watchdog.diagnosis.tracking.waits import compiled_at, resumed_at
from vllm_watchdog.verdict import PathStage

_SAMPLES_WITHOUT_IT = 3
_WRITES_OF_A_REQUEST = 2  # its token, and the statistics of the step that frees it
_CLIENTS_GIVING_UP = 3


def find_holdups(state: FoldState) -> tuple[Holdup, ...]:
    """Each can cause what the later ones look for, so the first is the most telling."""
    if not state.startup.is_ready or state.stop_at is not None or state.stopped():
        return ()
    found = (
        *_missing_threads(state),
        *_blocked_loops(state),
        *_busy_threads(state, PathStage.OUTPUT_THREAD),
        *_busy_threads(state, PathStage.INPUT_THREAD),
        *_unhandled_output(state),
        *_busy_threads(state, PathStage.TOKENIZER),
        *_neglected_requests(state),
        *_busy_ranks(state),
    )
    return found if any(each.allowance for each in found) else (*found, *_lost_canary(state))


def _missing_threads(state: FoldState) -> Iterator[Holdup]:
    """One that was never seen may have died before watching began, or have another name in a later release."""
    for member in state.living(Role.ENGINE):
        absent = [stage for stage in threads.ENGINE_THREADS if member.thread(stage) is None]
        if thread := threads.ended(member):
            yield Holdup(stage=thread.last.stage, since=thread.ran_at, allowance=None, member=member, is_missing=True)
        elif len(absent) == 1 and member.is_in_its_loop and not _passed_after(member, state):
            is_shown = len(member.readings) >= _SAMPLES_WITHOUT_IT and _is_known_to_fail(state)
            allowance = state.limits.stall_after if is_shown else None
            yield Holdup(stage=absent[0], since=member.met_at, allowance=allowance, member=member, is_missing=True)


def _is_known_to_fail(state: FoldState) -> bool:
    canary_since, inherited = state.canary.waiting_since, state.inherited
    is_canary_overdue = canary_since is not None and state.waited(canary_since) >= state.limits.stall_after
    return is_canary_overdue or state.incident is not None or (inherited is not None and inherited.life == state.life)


def _blocked_loops(state: FoldState) -> Iterator[Holdup]:
    """Of several front ends any one may answer a probe, so only a lone one is cleared by that."""
    front_ends = state.living(Role.API) if state.launch.serves_http else []
    for member in front_ends:
        loop = member.thread(PathStage.FRONT_END)
        if loop is None or loop.busy_since is None or state.now - loop.seen_at > FRESH_SECONDS:
            continue
        alive_at = max(member.loop_alive_at, state.frontend.answered_at if len(front_ends) == 1 else 0.0)
        if alive_at < loop.seen_at:
            since = max(loop.busy_since, alive_at, member.moved_at, resumed_at(state))
            is_shown = member.has_shown_epoll or loop.was_seen_waiting or len(front_ends) > 1
            allowance = state.limits.stall_after if is_shown else None
            yield Holdup(stage=PathStage.FRONT_END, since=since, allowance=allowance, member=member, thread=loop.last)


def _busy_threads(state: FoldState, stage: PathStage) -> Iterator[Holdup]:
    if stage is PathStage.TOKENIZER and not state.launch.serves_http:  # a script's pools are its own affair
        return
    for member in state.living(Role.API, Role.ENGINE):
        for thread in (each for each in member.threads if each.last.stage is stage):
            # A request that came and went meanwhile shows that this thread is not in the way.
            is_busy = thread.busy_since is not None and thread.busy_since > _passed_after(member, state)
            served_at = _served_at(member, state)
            if is_busy and thread.seen_at >= max(served_at, state.now - FRESH_SECONDS):
                since = max(thread.busy_since or 0.0, served_at, resumed_at(state))
                allowance = _allowance_of(thread, member, state)
                yield Holdup(stage=stage, since=since, allowance=allowance, member=member, thread=thread.last)


def _allowance_of(thread: TrackedThread, member: TrackedProcess, state: FoldState) -> float | None:
    """A thread that was never seen to wait may be waiting now, in a way that is not known."""
    has_canary = state.canary.waiting_since is not None
    if member.role is Role.ENGINE:
        return state.limits.stall_after if thread.was_seen_waiting or has_canary or do_clients_wait(state) else None
    # A pool may also run long jobs that only their own caller waits for, such as the download of an adapter.
    is_downloading = state.now - member.loaded_at <= FRESH_SECONDS
    if not (has_canary or (thread.was_seen_waiting and do_clients_wait(state) and not is_downloading)):
        return None
    is_computing = state.now - member.computed_at <= FRESH_SECONDS and member.computed_at > (thread.busy_since or 0) + 2
    return state.limits.slow if is_computing or is_downloading else state.limits.stall_after


def _engines_of(member: TrackedProcess, state: FoldState) -> list[EngineProgress]:
    return [each for key, each in state.engines.items() if member.role is Role.API or key == member.engine_key]


def _passed_after(member: TrackedProcess, state: FoldState) -> float:
    return max((engine.passed_after for engine in _engines_of(member, state)), default=0.0)


def _served_at(member: TrackedProcess, state: FoldState) -> float:
    tokenized_at = state.traffic.ended_at.get(Route.TOKENIZE, 0.0) if member.role is Role.API else 0.0
    return max([tokenized_at, *(engine.delivered_at for engine in _engines_of(member, state))])


def _unhandled_output(state: FoldState) -> Iterator[Holdup]:
    """An engine has sent output, or gone idle, and the front end's series show nothing of it."""
    if not state.launch.serves_http or state.is_at_rest:
        return
    front_ends = state.living(Role.API)
    for key, engine in state.engines.items():
        metrics, unheard = engine.metrics, engine.unheard
        if metrics is None or demand(engine, state.now) is None or key not in _engines_in_sight(state):
            continue
        ended = state.traffic.requests_ended.get(Route.INFERENCE, 0) - unheard.requests_ended
        has_rested = unheard.idle_at is not None and engine.metrics_at >= unheard.idle_at + PROBE_INTERVAL
        if metrics.running and (has_rested or unheard.bursts > 1):  # an engine with a running request is never idle
            since, is_shown = state.traffic.heard_at, True
        elif unheard.since is None or engine.metrics_at < unheard.since + PROBE_INTERVAL:
            continue
        elif has_rested or unheard.bursts > 1:
            if unheard.writes < _WRITES_OF_A_REQUEST or metrics.waiting or _may_step_for_others(state):
                continue
            # One request that was cancelled before its first token can look the same.
            since, is_shown = unheard.since, unheard.bursts > 1 or not ended
        elif _sends_on_unheard(engine, ended, state):
            since, is_shown = unheard.since, True
        else:
            continue
        is_awaited = state.canary.waiting_since is not None or (is_shown and do_clients_wait(state))
        yield Holdup(
            stage=PathStage.OUTPUT_HANDLER,
            since=max(since, resumed_at(state)),
            allowance=state.limits.stall_after if is_awaited else None,
            member=front_ends[0] if len(front_ends) == 1 else None,
        )


def _sends_on_unheard(engine: EngineProgress, requests_ended: int, state: FoldState) -> bool:
    """Without a pause. So does a healthy engine whose requests all wait, or that holds a cache for another server."""
    metrics = engine.metrics
    if metrics is None or engine.sent_at != state.table_at:
        return False
    if metrics.running:
        return requests_ended >= _CLIENTS_GIVING_UP
    return not (metrics.waiting or metrics.cache_usage or state.topology.has_several_engines)


def _may_step_for_others(state: FoldState) -> bool:
    """Beside engines that another front end feeds, one sends news of each wave to their coordinator."""
    with_metrics = sum(engine.metrics is not None for engine in state.engines.values())
    return state.topology.has_several_engines and with_metrics != state.topology.engines


def _engines_in_sight(state: FoldState) -> set[int]:
    return {member.engine_key for member in state.living(Role.ENGINE)}


def _neglected_requests(state: FoldState) -> Iterator[Holdup]:
    """Only `vllm serve` shows whether it was paused."""
    for key, engine in state.engines.items():
        since = engine.neglected_since
        is_settled = since is not None and engine.metrics_at >= since + PROBE_INTERVAL
        if since and is_settled and engine.pending_since is None and state.launch.serves_http:
            member = state.engine_process(key)
            yield Holdup(stage=PathStage.SCHEDULER, since=since, allowance=state.limits.slow, member=member)


def _busy_ranks(state: FoldState) -> Iterator[Holdup]:
    """Only one rank answers the engine, so another can hang at the end of a step. The next request will show it."""
    for engine in state.living(Role.ENGINE):
        reading = engine.reading(state.now)
        if engine.still_since is None or reading is None or reading.task is not Task.IDLE:
            continue
        for rank in (each for each in state.living(Role.WORKER) if each.engine_key == engine.engine_key):
            later = [each for each in rank.readings if each.at > engine.still_since + TABLE_INTERVAL]
            if later and rank.reading(state.now) and all(each.task is Task.STEP for each in later):
                yield Holdup(stage=PathStage.RANKS, since=engine.still_since, allowance=None, member=rank)


def _lost_canary(state: FoldState) -> Iterator[Holdup]:
    """While an engine has work, the canary waits behind that, and the engine's own allowance applies."""
    if state.canary.waiting_since is None or state.waits:
        return
    engines = state.engines.values()
    worked_at = max((engine.pending_seen_at for engine in engines), default=0.0)
    since = max(state.canary.waiting_since, state.delivered_at, worked_at, compiled_at(state), resumed_at(state))
    processes = [state.engine_process(key) for key in state.engines]
    are_idle = bool(processes) and all(each and each.reading(state.now) for each in processes)
    # The gauges show nothing of a first step, however long. Without them too, a queue would go unseen.
    has_gauges = bool(engines) and all(demand(engine, state.now) is not None for engine in engines)
    allowance = state.limits.stall_after if are_idle else state.limits.slow if has_gauges else None
    yield Holdup(stage=None, since=since, allowance=allowance)
