"""Puts together what the collectors should do next."""

from vllm_collectors.intervals import BLOCKER_INTERVAL, PEER_LASTS
from vllm_collectors.observations import Route
from vllm_watchdog.diagnosis.inputs import Wanted
from vllm_watchdog.diagnosis.policy import probing, sampling
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import PathStage, State


def plan(state: FoldState, judged: State) -> tuple[FoldState, Wanted]:
    now, living = state.now, state.living()
    if (judged is State.SUSPECT) != (state.suspect_since is not None):
        state = replace(state, suspect_since=None if state.suspect_since else now)
    quiet_start = not state.startup.is_ready and now - state.startup.advanced_at >= state.limits.suspect_after
    is_worried = judged in (State.SUSPECT, State.STALLED, State.CRASHED)
    is_alarmed = is_worried or now - state.peer_asked_at <= PEER_LASTS
    is_urgent = (is_alarmed and sampling.is_alarm_young(state)) or state.failed_at is not None
    due = sampling.due(state, is_alarmed=is_alarmed, quiet_start=quiet_start)
    wants_blockers = quiet_start and state.startup.was_seen and now - state.blockers_asked_at >= BLOCKER_INTERVAL
    outputs = ((member.pid, member.thread(PathStage.OUTPUT_THREAD)) for member in living)
    wanted = Wanted(
        stacks=tuple(member.process.life for member in due),
        blockers=tuple(member.pid for member in sampling.worth_sampling(state)) if wants_blockers else (),
        output_threads={pid: thread.last.tid for pid, thread in outputs if thread and thread.last.tid},
        path_threads={member.pid: threads.worth_listing(member) for member in living if member.threads},
        table_interval=probing.table_interval(state, judged, is_urgent=is_urgent),
        probe_interval=probing.probe_interval(state, judged, is_urgent=is_urgent),
        client_count=bool(state.holdups) or (is_worried and is_urgent),
        canary=probing.is_canary_due(state),
        canary_may_wait=probing.may_canary_wait(state),
        wakes=state.traffic.requests_ended.get(Route.RESUME, 0),
        peer_stacks=is_worried or quiet_start,
        output_at=min((engine.delivered_after for engine in state.engines.values()), default=None),
        is_urgent=is_urgent,
    )
    if due:
        state = replace(state, members=state.members | {member.pid: replace(member, asked_at=now) for member in due})
    if wanted.canary:
        state = replace(state, canary=replace(state.canary, asked_for_at=now))
    return replace(state, blockers_asked_at=now) if wants_blockers else state, wanted
