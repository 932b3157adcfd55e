"""Decides whose stack to read next: seldom while all is well, everyone on suspicion."""

from vllm_collectors.intervals import (
    CALM_TABLE_INTERVAL,
    FIRST_LOOK,
    LOOP_LAG,
    ONE_TABLE,
    STACK_INTERVAL,
    STACK_LASTS,
    TABLE_INTERVAL,
)
from vllm_collectors.observations import Role, Route
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.diagnosis.tracking.allowances import shortest_allowance
from vllm_watchdog.diagnosis.tracking.peers import does_group_deliver, is_group_untroubled

ROUTINE_SECONDS = 120.0
QUIET_ENGINE_SECONDS = 3.0
_BEFORE_IT_IS_STALE = STACK_LASTS - LOOP_LAG
SUSPECT_SECONDS = 1.5
_SECONDS_PER_PROCESS = 0.05  # py-spy then takes under half a core, however many ranks there are
_INCIDENT_IS_KNOWN_AFTER = 10.0
_SUSPICION_IS_OLD_AFTER = 30.0
# However short an allowance is, this many samples fit in it.
_SAMPLES_ON_SUSPICION = 8
_SAMPLES_OF_A_QUIET_ENGINE = 4


def worth_sampling(state: FoldState) -> list[TrackedProcess]:
    in_python = (member for member in state.living() if not member.process.is_native)
    return [member for member in in_python if member.role is not Role.OTHER or member.process.may_be_vllm]


def due(state: FoldState, *, is_alarmed: bool, quiet_start: bool) -> list[TrackedProcess]:
    candidates = worth_sampling(state)
    everyone = _interval(state, len(candidates), is_alarmed=is_alarmed, quiet_start=quiet_start)
    return [each for each in candidates if state.now - each.asked_at >= min(everyone, _own_interval(each, state))]


def _interval(state: FoldState, processes: int, *, is_alarmed: bool, quiet_start: bool) -> float:
    affordable = max(
        min(SUSPECT_SECONDS, shortest_allowance(state) / _SAMPLES_ON_SUSPICION), processes * _SECONDS_PER_PROCESS
    )
    if is_alarmed:
        return affordable if is_alarm_young(state) else max(affordable, STACK_INTERVAL)
    if quiet_start:
        return max(affordable, min(QUIET_ENGINE_SECONDS, state.limits.startup_stall_after / _SAMPLES_ON_SUSPICION))
    return ROUTINE_SECONDS


def is_alarm_young(state: FoldState) -> bool:
    if state.incident and state.incident.opened_at:
        return state.now - state.incident.opened_at < _INCIDENT_IS_KNOWN_AFTER
    return state.suspect_since is None or state.now - state.suspect_since < _SUSPICION_IS_OLD_AFTER


def _own_interval(member: TrackedProcess, state: FoldState) -> float:
    quiet = min(QUIET_ENGINE_SECONDS, shortest_allowance(state) / _SAMPLES_OF_A_QUIET_ENGINE)
    if (lost := threads.ended(member)) and member.asked_at < lost.ran_at:
        return 0.0
    held = (each.member.pid for each in state.holdups if each.member and (each.thread or each.lacks_its_thread))
    if member.pid in held:
        return quiet / 2 if state.now - member.met_at < FIRST_LOOK else quiet
    if member.role is Role.ENGINE:
        if _needs_no_look(member, state):
            return ROUTINE_SECONDS
        # A stall counts from the sample that shows its step to have begun.
        is_thought_idle = member.engine_key not in state.waits and member.still_since is not None
        return min(quiet, 0.75 * TABLE_INTERVAL) if is_thought_idle else quiet
    if not member.readings or not state.startup.is_ready:
        return STACK_INTERVAL
    if member.asked_at < state.startup.ready_at:  # so that a crash never finds only a start-up stack
        return 0.0
    if member.role is Role.WORKER and not state.engines:
        return ROUTINE_SECONDS if _is_vouched_for(member, state) else _BEFORE_IT_IS_STALE
    may_hold_up = _may_hold_requests(member, state) if member.role is Role.API else _outlasts_its_step(member, state)
    return quiet if may_hold_up else ROUTINE_SECONDS


def _is_vouched_for(rank: TrackedProcess, state: FoldState) -> bool:
    """Its engine's node sees output, or has no doubt of a rank that was last seen idle."""
    return does_group_deliver(state) or (is_group_untroubled(state) and rank.readings[-1].task is Task.IDLE)


def _needs_no_look(engine: TrackedProcess, state: FoldState) -> bool:
    """Whether a sample of the engine can be saved: it is known to be where it was, or its output flows."""
    read_at = engine.readings[-1].at if engine.readings else 0.0
    fresh_for = min(ONE_TABLE, shortest_allowance(state) / _SAMPLES_ON_SUSPICION)
    if state.table_at - read_at < fresh_for and (engine.still_since or 0) <= read_at:
        return True
    progress = state.engines.get(engine.engine_key)
    # Its writes may be log lines, and only a sample shows that it has left its start-up, and which thread sends output.
    was_starting = not state.startup.is_ready or any(each.task is Task.START for each in engine.readings[-1:])
    if progress is None or was_starting:
        return False
    if engine.process.output_writes is None:
        return state.table_at - progress.moved_at < ONE_TABLE
    # An engine whose output thread writes is not held up there, whether or not anything is delivered.
    seen_at_work = max(progress.pending_seen_at, progress.delivered_at)
    return progress.sent_at == state.table_at and state.now - seen_at_work < _BEFORE_IT_IS_STALE


def _may_hold_requests(front_end: TrackedProcess, state: FoldState) -> bool:
    """Whether its loop is away, or its tokenizer has run since a request last passed through an idle server."""
    passed_at = max(
        (engine.idle_before_delivered + 2 * CALM_TABLE_INTERVAL for engine in state.engines.values()), default=0.0
    )
    accounted_for = max(passed_at, state.traffic.ended_at.get(Route.TOKENIZE, 0.0), front_end.asked_at)
    ran_at = max((each.ran_at for each in front_end.threads), default=0.0)
    active_at = max([state.delivered_at, *(each.wrote_at for each in state.engines.values())])
    has_settled = state.now - active_at > ONE_TABLE
    # Or a later job in the same frame would pass for the one that was seen, and be excused with it.
    was_busy = front_end.asked_at < state.delivered_at and any(each.busy_since for each in front_end.threads)
    return front_end.is_loop_away or ((ran_at > accounted_for or was_busy) and has_settled and not state.waits)


def _outlasts_its_step(rank: TrackedProcess, state: FoldState) -> bool:
    """Whether it was last seen inside a step, and its engine has gone idle."""
    engine = state.engines.get(rank.engine_key)
    is_idle = engine is not None and engine.pending_since is None and engine.idle_at > engine.moved_at + TABLE_INTERVAL
    return is_idle and rank.readings[-1].task is Task.STEP
