"""How long, in watched time, each thing may go on before it is an incident."""

import math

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


def _allowance(stage: PathStage | None, sign: Sign, pace: Pace, limits: Limits) -> float:
    """The table, by stage and by what the evidence shows. An unproven holdup is only ever a doubt."""
    stall, slow, step = limits.stall_after, limits.slow, step_allowance(pace, limits)
    table: dict[PathStage | None, dict[Sign, float]] = {
        PathStage.FRONT_END: {Sign.BLOCKED: stall, Sign.SILENT: stall},
        PathStage.TOKENIZER: {Sign.BLOCKED: stall, Sign.COMPUTING: slow},
        PathStage.INPUT_THREAD: {Sign.BLOCKED: stall},
        PathStage.SCHEDULER: {
            Sign.ASLEEP: slow,
            Sign.TURNING: slow,
            Sign.REMOTE_CACHE: slow,
            Sign.MAY_PREFILL: VERY_SLOW * slow,
        },
        PathStage.RANKS: {
            Sign.STANDSTILL: standstill_allowance(pace, limits) or step,
            Sign.STEP: step,
            Sign.COMPUTING: slow,
            Sign.COMPILING: slow,
            Sign.UNSEEN: slow,
            Sign.UTILITY_CALL: VERY_SLOW * slow,
        },
        PathStage.OUTPUT_THREAD: {Sign.BLOCKED: stall},
        PathStage.OUTPUT_HANDLER: {Sign.BLOCKED: stall},
        None: {Sign.BLOCKED: stall, Sign.UNSEEN: slow},
    }
    return math.inf if sign is Sign.UNPROVEN else table[stage][sign]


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
    allowance = _allowance(stage, sign, pace or Pace(), state.limits)
    return Holdup(
        stage=stage, sign=sign, since=since, until=state.now, allowance=allowance, member=member, thread=thread
    )


def shortest_allowance(state: FoldState) -> float:
    limits, paces = state.limits, [engine.pace for engine in state.engines.values()]
    allowances = (standstill_allowance(pace, limits) or step_allowance(pace, limits) for pace in paces)
    return min(allowances, default=limits.stall_after)


def suspect_after(state: FoldState, key: int) -> float:
    """When an engine's wait becomes a doubt: early enough that the evidence is in before any allowance ends."""
    shortest = standstill_allowance(state.engines[key].pace, state.limits)
    return min(state.limits.suspect_after, 0.4 * shortest) if shortest else state.limits.suspect_after
