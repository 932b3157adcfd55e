"""Finds the stages of a request's path, outside the engine's steps, that are not waiting for work.

Each holdup makes the server `suspect`. Only one with an allowance can become an incident.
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
from vllm_watchdog.diagnosis.tracking import output_handler, threads
from vllm_watchdog.diagnosis.tracking.traffic import do_clients_wait
from vllm_watchdog.diagnosis.tracking.waits import compiled_at
from vllm_watchdog.verdict import PathStage

_SAMPLES_WITHOUT_IT = 3


def find_holdups(state: FoldState) -> tuple[Holdup, ...]:
    """Each can cause what the later ones look for, so the first is the most telling."""
    if not state.startup.is_ready or state.stop_at is not None or state.stopped() or state.is_table_overdue:
        return ()
    found = (
        *_missing_threads(state),
        *_blocked_loops(state),
        *_busy_threads(state, PathStage.OUTPUT_THREAD),
        *_busy_threads(state, PathStage.INPUT_THREAD),
        *output_handler.find_holdups(state),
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
        elif len(absent) == 1 and member.is_in_its_loop and not _does_without_it(member, state):
            is_shown = len(member.readings) >= _SAMPLES_WITHOUT_IT and _is_known_to_fail(absent[0], state)
            allowance = state.limits.stall_after if is_shown else None
            yield Holdup(stage=absent[0], since=member.met_at, allowance=allowance, member=member, is_missing=True)


def _does_without_it(engine: TrackedProcess, state: FoldState) -> bool:
    return _passed_after(engine, state) > 0 or state.now - _served_at(engine, state) <= FRESH_SECONDS


def _is_known_to_fail(stage: PathStage, state: FoldState) -> bool:
    canary_since, inherited = state.canary.waiting_since, state.inherited
    is_canary_overdue = canary_since is not None and state.clock.since(canary_since) >= state.limits.stall_after
    incident = state.incident or (inherited.incident if inherited and inherited.life == state.life else None)
    return is_canary_overdue or (incident is not None and incident.stage is stage)


def _blocked_loops(state: FoldState) -> Iterator[Holdup]:
    """Of several front ends any one may answer a probe, so only a lone one is cleared by that."""
    front_ends = state.living(Role.API) if state.launch.serves_http else []
    for member in front_ends:
        loop = member.thread(PathStage.FRONT_END)
        if loop is None or loop.busy_since is None or state.now - loop.seen_at > FRESH_SECONDS:
            continue
        alive_at = max(member.loop_alive_at, state.frontend.answered_at if len(front_ends) == 1 else 0.0)
        if alive_at < loop.seen_at:
            since = max(loop.busy_since, alive_at, member.moved_at, state.resumed_at)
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
                since = max(thread.busy_since or 0.0, served_at, state.resumed_at)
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
    since = max(state.canary.waiting_since, state.delivered_at, worked_at, compiled_at(state), state.resumed_at)
    processes = [state.engine_process(key) for key in state.engines]
    are_idle = bool(processes) and all(each and each.reading(state.now) for each in processes)
    # The gauges show nothing of a first step, however long. Without them too, a queue would go unseen.
    has_gauges = bool(engines) and all(engine.demand(state.now) is not None for engine in engines)
    allowance = state.limits.stall_after if are_idle else state.limits.slow if has_gauges else None
    yield Holdup(stage=None, since=since, allowance=allowance)
