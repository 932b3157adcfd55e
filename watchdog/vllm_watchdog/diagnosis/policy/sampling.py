"""Decides whose stack to read next: seldom while all is well, everyone on suspicion."""

from dataclasses import replace

from vllm_collectors.intervals import TABLE_INTERVAL
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import Wanted
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess
from vllm_watchdog.verdict import State

_ROUTINE_SECONDS = 30.0
_ROUTINE_SECONDS_PER_PROCESS = 6.0  # py-spy then takes about half a percent of a core
_LONGEST_SECONDS = 120.0
_QUIET_ENGINE_SECONDS = 3.0
_STARTING_SECONDS = 5.0
_SUSPECT_SECONDS = 1.5
_SECONDS_PER_PROCESS = 0.05  # py-spy then takes under half a core, however many ranks there are
_KNOWN_INCIDENT_SECONDS = 5.0
_INCIDENT_IS_KNOWN_AFTER = 10.0
_PEER_ASKS_FOR = 5.0
_JUST_NOW_SECONDS = 1.5 * TABLE_INTERVAL
# However short an allowance is, this many samples fit in it.
_SAMPLES_ON_SUSPICION = 6
_SAMPLES_OF_A_QUIET_ENGINE = 4


def worth_sampling(state: FoldState) -> list[TrackedProcess]:
    return [member for member in state.living() if member.role is not Role.OTHER or member.process.may_be_vllm]


def plan(state: FoldState, judged: State) -> tuple[FoldState, Wanted]:
    now, living = state.now, state.living()
    candidates = worth_sampling(state)
    quiet_start = not state.startup.is_ready and now - state.startup.advanced_at >= state.limits.suspect_after
    is_worried = judged in (State.SUSPECT, State.STALLED, State.CRASHED)
    is_alarmed = is_worried or now - state.peer_asked_at <= _PEER_ASKS_FOR
    everyone = _interval(state, len(candidates), is_alarmed=is_alarmed, quiet_start=quiet_start)
    due = [member for member in candidates if now - member.asked_at >= min(everyone, _own_interval(member, state))]
    members = {**state.members, **{member.pid: replace(member, asked_at=now) for member in due}}
    wants_blockers = quiet_start and state.startup.was_seen and now - state.blockers_asked_at >= _QUIET_ENGINE_SECONDS
    wanted = Wanted(
        stacks=tuple(member.process.life for member in due),
        blockers=tuple(member.pid for member in candidates) if wants_blockers else (),
        output_threads={member.pid: member.output_thread for member in living if member.output_thread},
        peer_stacks=is_worried or quiet_start,
        output_at=min((engine.delivered_after for engine in state.engines.values()), default=None),
        is_urgent=judged is State.SUSPECT or state.failed_at is not None or (is_alarmed and _is_young(state)),
    )
    return replace(state, members=members, blockers_asked_at=now if wants_blockers else state.blockers_asked_at), wanted


def _interval(state: FoldState, processes: int, *, is_alarmed: bool, quiet_start: bool) -> float:
    affordable = max(
        min(_SUSPECT_SECONDS, state.limits.stall_after / _SAMPLES_ON_SUSPICION), processes * _SECONDS_PER_PROCESS
    )
    if is_alarmed:
        return affordable if _is_young(state) else max(affordable, _KNOWN_INCIDENT_SECONDS)
    if quiet_start:
        return max(affordable, min(_QUIET_ENGINE_SECONDS, state.limits.startup_stall_after / _SAMPLES_ON_SUSPICION))
    return max(_ROUTINE_SECONDS, processes * _ROUTINE_SECONDS_PER_PROCESS)


def _is_young(state: FoldState) -> bool:
    opened_at = state.incident.opened_at if state.incident else None
    return opened_at is None or state.now - opened_at < _INCIDENT_IS_KNOWN_AFTER


def _own_interval(member: TrackedProcess, state: FoldState) -> float:
    if member.role is Role.ENGINE:
        engine = state.engines.get(member.engine_key)
        is_advancing = engine is not None and state.now - max(engine.delivered_at, engine.turned_at) < _JUST_NOW_SECONDS
        is_confirmed = bool(member.readings) and state.now - member.readings[-1].at < _JUST_NOW_SECONDS
        return (
            _LONGEST_SECONDS
            if is_advancing or is_confirmed
            else min(_QUIET_ENGINE_SECONDS, state.limits.stall_after / _SAMPLES_OF_A_QUIET_ENGINE)
        )
    if not member.readings or not state.startup.is_ready:
        return _STARTING_SECONDS
    # Once more when serving begins, so that a crash never finds only a start-up stack.
    return 0.0 if member.asked_at < state.startup.ready_at else _LONGEST_SECONDS
