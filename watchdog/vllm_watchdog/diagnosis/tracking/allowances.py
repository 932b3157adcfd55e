"""How long, in watched time, each thing may go on before it is an incident."""

import math
from enum import Enum, auto

from vllm_collectors.intervals import PEER_INTERVAL, TABLE_INTERVAL, URGENT_INTERVAL
from vllm_watchdog.diagnosis.inputs import Limits
from vllm_watchdog.diagnosis.stack_reading import PathThread
from vllm_watchdog.diagnosis.state import FoldState, Holdup, Pace, Sign, TrackedProcess
from vllm_watchdog.diagnosis.tracking.pace import standstill_allowance, step_allowance
from vllm_watchdog.verdict import PathStage

# These faults prove themselves, and wait only for the evidence to be complete.
STOPPED_PROCESS = 1.9 * TABLE_INTERVAL  # three tables in a row
DEAD_THREAD = 1.0  # for its traceback
LOGGED_FAILURE = 2.5 * URGENT_INTERVAL  # two looks at the metrics, so a server that carries on is seen to
LOGGED_FAILURE_OF_WORKERS = 4.5 * PEER_INTERVAL  # their node learns of progress from the engine's node

VERY_SLOW = 5  # times --startup-stall-after


class _Limit(Enum):
    LEARNED_STANDSTILL = auto()
    LEARNED_STEP = auto()  # --stall-after, unless that is auto
    STALL = auto()  # --stall-after
    SLOW = auto()  # --startup-stall-after
    VERY_SLOW = auto()
    NONE = auto()  # it is only ever a doubt


_THREAD = {Sign.BLOCKED: _Limit.STALL, Sign.UNPROVEN: _Limit.NONE}
_TABLE: dict[PathStage | None, dict[Sign, _Limit]] = {
    PathStage.FRONT_END: {**_THREAD, Sign.SILENT: _Limit.STALL},
    PathStage.TOKENIZER: {**_THREAD, Sign.COMPUTING: _Limit.SLOW},
    PathStage.INPUT_THREAD: _THREAD,
    PathStage.SCHEDULER: {
        Sign.ASLEEP: _Limit.SLOW,
        Sign.TURNING: _Limit.SLOW,
        Sign.REMOTE_CACHE: _Limit.SLOW,
        Sign.MAY_PREFILL: _Limit.VERY_SLOW,
    },
    PathStage.RANKS: {
        Sign.STANDSTILL: _Limit.LEARNED_STANDSTILL,
        Sign.STEP: _Limit.LEARNED_STEP,
        Sign.COMPUTING: _Limit.SLOW,
        Sign.COMPILING: _Limit.SLOW,
        Sign.UNSEEN: _Limit.SLOW,
        Sign.UTILITY_CALL: _Limit.VERY_SLOW,
        Sign.UNPROVEN: _Limit.NONE,
    },
    PathStage.OUTPUT_THREAD: _THREAD,
    PathStage.OUTPUT_HANDLER: _THREAD,
    None: {**_THREAD, Sign.UNSEEN: _Limit.SLOW},
}


def holdup(
    state: FoldState,
    stage: PathStage | None,
    sign: Sign,
    since: float,
    member: TrackedProcess | None = None,
    thread: PathThread | None = None,
    *,
    pace: Pace | None = None,
) -> Holdup:
    """One that goes on now, with the allowance that the table gives it."""
    allowance = _seconds(_TABLE[stage][sign], pace or Pace(), state.limits)
    return Holdup(
        stage=stage, sign=sign, since=since, until=state.now, allowance=allowance, member=member, thread=thread
    )


def _seconds(limit: _Limit, pace: Pace, limits: Limits) -> float:
    match limit:
        case _Limit.LEARNED_STANDSTILL:
            return standstill_allowance(pace, limits) or step_allowance(pace, limits)
        case _Limit.LEARNED_STEP:
            return step_allowance(pace, limits)
        case _Limit.STALL:
            return limits.stall_after
        case _Limit.SLOW:
            return limits.slow
        case _Limit.VERY_SLOW:
            return VERY_SLOW * limits.slow
    return math.inf


def shortest_allowance(state: FoldState) -> float:
    allowances = (_seconds(_Limit.LEARNED_STANDSTILL, each.pace, state.limits) for each in state.engines.values())
    return min(allowances, default=state.limits.stall_after)


def suspect_after(state: FoldState, key: int) -> float:
    """When an engine's wait becomes a doubt: early enough that the evidence is in before any allowance ends."""
    shortest = standstill_allowance(state.engines[key].pace, state.limits)
    return min(state.limits.suspect_after, 0.4 * shortest) if shortest else state.limits.suspect_after
