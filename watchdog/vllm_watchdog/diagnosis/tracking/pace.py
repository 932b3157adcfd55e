"""Learns how long each engine's healthy steps can keep it from advancing. It serves --stall-after auto."""

from vllm_collectors.intervals import TABLE_INTERVAL
from vllm_watchdog.diagnosis.inputs import Limits
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState, Holdup, Pace, Pause, Sign
from vllm_watchdog.plumbing.frozen import replace

SHORTEST_ALLOWANCE = 4.0
ENOUGH_STEPS = 500
_MARGIN = 2.0
_REMEMBERED_SECONDS = 24 * 3600.0
_PAUSES_KEPT = 32
_STEPS = (Sign.STEP, Sign.STANDSTILL, Sign.COMPUTING, Sign.UNSEEN)  # the rest is slow by nature


def standstill_allowance(pace: Pace, limits: Limits) -> float | None:
    """The allowance of a step in which nothing computes. None until enough is learned."""
    if not limits.learns_pace or pace.steps < ENOUGH_STEPS:
        return None
    longest = max((pause.standstill for pause in pace.pauses if not pause.was_an_incident), default=0.0)
    return min(max(SHORTEST_ALLOWANCE, _MARGIN * longest), step_allowance(pace, limits))


def step_allowance(pace: Pace, limits: Limits) -> float:
    """The allowance of any other step. One that was an incident may have been a hang, so only a second teaches."""
    if not pace.pauses:
        return limits.stall_after
    healthy = [pause.seconds for pause in pace.pauses if not pause.was_an_incident]
    overdue = sorted(pause.seconds for pause in pace.pauses if pause.was_an_incident)
    return min(max(limits.stall_after, _MARGIN * max((*healthy, *overdue[:-1]), default=0.0)), limits.slow)


def learn(state: FoldState) -> FoldState:
    """Updates each engine's pace from the waits of the step before this one."""
    if not state.limits.learns_pace:
        return state
    engines = {
        key: replace(engine, pace=_learned(engine, state.waits.get(key), key, state))
        for key, engine in state.engines.items()
    }
    return replace(state, engines=engines)


def _learned(engine: EngineProgress, wait: Holdup | None, key: int, state: FoldState) -> Pace:
    pace = engine.pace
    pauses = tuple(pause for pause in pace.pauses if state.now - pause.ended_at <= _REMEMBERED_SECONDS)
    if wait is None or wait.sign not in _STEPS or state.stopped():
        return replace(pace, pauses=pauses, current=Pause())
    seconds = state.clock.since(wait.since) - TABLE_INTERVAL  # each end is known only to one table
    pause = Pause(
        ended_at=state.now,
        seconds=seconds,
        standstill=seconds if wait.sign is Sign.STANDSTILL else pace.current.standstill,
        was_an_incident=pace.current.was_an_incident or (state.case is not None and key in state.case.engines),
    )
    if engine.moved_at <= wait.since:
        return replace(pace, pauses=pauses, current=pause)
    is_telling = _MARGIN * seconds > SHORTEST_ALLOWANCE and not (pause.was_an_incident and pause.standstill)
    return replace(pace, pauses=_longest((*pauses, pause)) if is_telling else pauses, current=Pause())


def _longest(pauses: tuple[Pause, ...]) -> tuple[Pause, ...]:
    """Of each sort, so that many long steps do not crowd out a standstill."""
    by_length = sorted(pauses, key=lambda pause: -pause.seconds)[: _PAUSES_KEPT // 2]
    by_standstill = sorted(pauses, key=lambda pause: -pause.standstill)[: _PAUSES_KEPT // 2]
    return tuple(dict.fromkeys((*by_length, *by_standstill)))
