"""Puts the fold's state into words: the server's state, one sentence, and what each process is doing."""

from collections.abc import Sequence

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.policy import inherited
from vllm_watchdog.diagnosis.policy.serving import state_while_serving
from vllm_watchdog.diagnosis.rules.order import rule_of
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.exits import ended_cleanly, is_going_down, is_settling
from vllm_watchdog.diagnosis.tracking.peers import peer_gaps
from vllm_watchdog.diagnosis.tracking.startup import advanced_at, waits_for_another_node
from vllm_watchdog.diagnosis.tracking.views import all_views, unreachable_views
from vllm_watchdog.diagnosis.tracking.waits import allowance_in_force
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import HANG_KINDS, Activity, Gap, Incident, Kind, ProcessVerdict, State, Verdict

_NO_SERVER_IS_READY_SOONER = 30.0
_ROLE_ORDER = {Role.API: 0, Role.OTHER: 0, Role.ENGINE: 1, Role.WORKER: 2}


def verdict_of(state: FoldState, views: Sequence[ProcessView]) -> Verdict:
    judged, summary = _with_incident(state, state.incident) if state.incident else _without_incident(state)
    if (left_open := inherited.of_a_dead_life(state)) and state.inherited:
        judged, summary = State.STOPPED if state.inherited.state is State.STOPPED else State.CRASHED, left_open.summary
    return Verdict(
        state=judged,
        summary=summary,
        processes=process_verdicts([*_showing_holdups(views, state), *unreachable_views(state)], state.incident),
        incident=state.incident or left_open,
        gaps=(*(gap for gap in state.gaps if _is_missed(gap, judged, state)), *peer_gaps(state), *_unknown_size(state)),
        topology=state.topology if state.life else None,
        stall_after=round(allowance_in_force(state), 1),
    )


def process_verdicts(views: Sequence[ProcessView], incident: Incident | None) -> tuple[ProcessVerdict, ...]:
    in_order = sorted(views, key=lambda view: (_ROLE_ORDER.get(view.role, 0), view.rank or 0, view.pid))
    return tuple(_process(view, incident) for view in in_order)


def _unknown_size(state: FoldState) -> list[Gap]:
    if state.topology.ranks is not None or not state.launch.has_unread_options:
        return []
    problem = (
        "vLLM's --config file cannot be read, or has changed since it started. So the number of ranks is unknown, "
        "and none is named in a hang. Let the watchdog read that file, or vLLM's log."
    )
    return [Gap("config", problem)]


def _is_missed(gap: Gap, judged: State, state: FoldState) -> bool:
    if gap.source == "metrics":
        has_port = state.launch.serves_http or state.life is None
        return ((has_port and state.startup.is_ready) or judged is State.UNKNOWN) and not is_going_down(state)
    return gap.source != "log" or judged is not State.ABSENT


def _with_incident(state: FoldState, incident: Incident) -> tuple[State, str]:
    is_hang = state.case is not None and rule_of(state.case).finds_hangs
    if is_going_down(state):
        was_stopped = is_hang and state.stop_at is not None and state.failed_at is None
        return State.STOPPED if was_stopped else State.CRASHED, incident.summary
    has_lost_a_peer = any(view.activity is Activity.DEAD for view in (*all_views(state), *unreachable_views(state)))
    # A failed allocation ends no process by itself.
    is_death = incident.kind in (Kind.WORKER_DIED, Kind.NATIVE_CRASH) or (
        incident.kind is Kind.HOST_OOM and has_lost_a_peer
    )
    is_gone = state.life is None and incident.kind not in HANG_KINDS and state.frontend.closed_since is not None
    return State.CRASHED if is_death or is_gone else State.STALLED, incident.summary


def _without_incident(state: FoldState) -> tuple[State, str]:
    frontend = state.frontend
    if state.life is None and (not frontend.answered_at or frontend.closed_since):
        if state.candidates:
            pids = ", ".join(map(str, state.candidates))
            return State.UNKNOWN, f"Several vLLM servers are running (pids {pids}). Choose one with --pid."
        if not state.table_at:
            return State.UNKNOWN, "The processes have not been listed yet."
        return State.ABSENT, "No vLLM server is running. Waiting for one."
    if ended := _ended(state):
        return ended
    if state.failed_at is not None and state.stop_at is None:
        return State.SUSPECT, "A fatal error was reported. Watching whether the server carries on."
    if state.is_table_overdue:
        return State.UNKNOWN, f"vLLM's processes could not be listed for {state.now - state.table_at:.0f} s."
    if state.startup.is_ready:
        return state_while_serving(state)
    if not state.startup.was_seen:
        if state.launch.serves_http and state.now - state.born_at < _NO_SERVER_IS_READY_SOONER:
            return State.STARTING, "vLLM is starting."
        return State.UNKNOWN, "The process is running, but nothing shows what vLLM is doing."
    if waits_for_another_node(state):
        is_overdue = state.clock.since(advanced_at(state)) >= state.limits.startup_stall_after
        if is_overdue and state.topology.ranks is None:
            return (
                State.UNKNOWN,
                "Start-up has stopped advancing. The server's size is unknown, so it may be waiting for another node.",
            )
        return State.STARTING, "vLLM is starting, and may be waiting for another node."
    return State.STARTING, f"vLLM is starting: {state.story.stage}." if state.story.stage else "vLLM is starting."


def _ended(state: FoldState) -> tuple[State, str] | None:
    if not is_going_down(state):
        return None
    if is_settling(state) and state.stop_at is None:
        return State.SUSPECT, "A process has exited. Finding out why."
    if state.stop_at is None and _answers_after_its_exits(state):
        return State.SUSPECT, "A process has exited, and the server still answers. Watching whether it carries on."
    if ended_cleanly(state):
        return State.STOPPED, "vLLM was shut down."
    return State.UNKNOWN, "vLLM has ended, and neither an exit status nor a log shows why."


def _answers_after_its_exits(state: FoldState) -> bool:
    return state.frontend.closed_since is None and state.frontend.answered_at > state.exits()[-1][1].at


def _showing_holdups(views: Sequence[ProcessView], state: FoldState) -> list[ProcessView]:
    """Shows a process as working, though its main thread is idle, while another thread holds requests up."""
    frames = {each.member.pid: each.thread.frame for each in reversed(state.holdups) if each.member and each.thread}
    return [
        replace(each, activity=Activity.WORKING, frame=frames[each.pid])
        if each.host == state.host and each.pid in frames and each.activity is Activity.IDLE
        else each
        for each in views
    ]


def _process(view: ProcessView, incident: Incident | None) -> ProcessVerdict:
    culprit = incident.culprit if incident and incident.kind not in HANG_KINDS else None
    has_failed = culprit is not None and (culprit.pid, culprit.host) == (view.pid, view.host)
    return ProcessVerdict(
        pid=view.pid,
        role=view.role,
        rank=view.rank,
        engine=view.engine,
        host=view.host,
        activity=Activity.FAILED if has_failed and view.activity is not Activity.DEAD else view.activity,
        frame=describe(view.frame) if view.frame else None,
        device=view.device,
    )
