"""Keeps the log's story and the platform's reports, and forgets a failure that the server went on to survive."""

from functools import reduce

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.from_log.cause import only_consequences, root_cause
from vllm_watchdog.diagnosis.from_log.story import LogStory, absorb, forget_failures, opens_a_new_life
from vllm_watchdog.diagnosis.inputs import Observations
from vllm_watchdog.diagnosis.reasons import with_blame_of
from vllm_watchdog.diagnosis.state import EngineProgress, FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.diagnosis.tracking.platform_faults import absorb_reports, platform_fault
from vllm_watchdog.diagnosis.tracking.views import culprit_of, view
from vllm_watchdog.diagnosis.tracking.waits import has_recovered
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import HANG_KINDS, Culprit, Finding, Kind, Phase

# A server that still answers this long after a request to stop was not stopping.
_LONGEST_DRAIN = 900.0


def absorb_log(state: FoldState, seen: Observations) -> FoldState:
    now = state.now
    if seen.interfaces:
        state = replace(state, story=replace(state.story, interfaces=seen.interfaces))
    if seen.backlog_events:
        state = replace(state, backlog=reduce(_of_the_last_life, seen.backlog_events, state.backlog))
    if seen.log_events:
        story = absorb(state.story, seen.log_events)
        if story.milestones != state.story.milestones:
            state = replace(state, startup=replace(state.startup, advanced_at=now))
        state = replace(state, story=story, log_cause=root_cause(story))
    if seen.xids or seen.oom_kills:
        state = absorb_reports(state, seen.xids, seen.oom_kills)
    has_failed = state.log_cause is not None or platform_fault(state) is not None
    is_announced = seen.stop_announced or bool(seen.restarts)
    is_stopping = is_announced or state.story.stop_requested
    if not (has_failed or is_stopping or state.failed_at):
        return state
    return replace(
        state,
        failed_at=state.failed_at or now if has_failed else None,
        stop_at=state.stop_at or now if is_stopping else state.stop_at,
        is_stop_announced=state.is_stop_announced or is_announced,
    )


def _of_the_last_life(story: LogStory, event: LogEvent) -> LogStory:
    """A log that is appended to also holds earlier lives, which say nothing of this one."""
    return absorb(LogStory() if opens_a_new_life(story, event) else story, (event,))


def forget_what_it_survived(before: FoldState, state: FoldState) -> FoldState:
    if state.stop_at is not None and state.frontend.answered_at - state.stop_at > _LONGEST_DRAIN:
        state = replace(state, stop_at=None, is_stop_announced=False, story=replace(state.story, stop_requested=False))
    # An engine that has lost its input thread still finishes the requests that it has.
    if state.failed_at is None or state.exits() or any(map(threads.ended, state.living(Role.ENGINE))):
        return state
    # Attaching to a running server also makes it ready, which is no progress.
    has_started = state.startup.is_ready and not before.startup.is_ready and before.startup.was_seen
    has_survived = _has_served_since(state, state.failed_at) or (has_started and before.failed_at is not None)
    return without_failures(state) if has_survived else state


def without_failures(state: FoldState) -> FoldState:
    return replace(state, story=forget_failures(state.story), log_cause=None, xids=(), oom_kills=(), failed_at=None)


def reported_failure(state: FoldState) -> Finding | None:
    """What the log and the platform report, together, tied to this life's processes."""
    platform, logged = platform_fault(state), state.log_cause
    finding = _combined(platform, logged) if platform and logged else platform or logged
    is_logged = finding is not None and logged is not None and finding.culprit == logged.culprit
    return finding and placed(finding, state, is_logged=is_logged)


def explained_by_earlier_lines(hang: Finding, state: FoldState) -> Finding:
    """A line from before watching began opens nothing. It can explain a hang, if one of this life's pids wrote it."""
    if hang.culprit is not None or not state.backlog.fatal or state.backlog.stop_requested:
        return hang
    cause = root_cause(state.backlog)
    if cause is None or cause.kind in HANG_KINDS or cause.culprit is None or only_consequences(state.backlog):
        return hang
    if not any(each.pid == each.process.own_pid == cause.culprit.pid for each in state.living()):
        return hang
    return replace(placed(cause, state, is_logged=True), evidence=(*cause.evidence, *hang.evidence))


def engines_concerned(state: FoldState, finding: Finding | None) -> list[EngineProgress]:
    number = finding.culprit.engine if finding and finding.culprit else None
    return [engine for key, engine in state.engines.items() if number in (None, key) or key < 0]


def _has_served_since(state: FoldState, since: float) -> bool:
    if not state.engines:
        return state.group_delivered_at > since
    # Idleness proves nothing here: a worker that raised goes back to its idle loop.
    engines = engines_concerned(state, reported_failure(state))
    return any(has_recovered(replace(each, idle_at=0, delivered_at=each.delivered_after), since) for each in engines)


def _combined(platform: Finding, logged: Finding) -> Finding:
    """The platform knows why; the log may know where."""
    if logged.kind is Kind.HARDWARE_FAULT and platform.kind is not Kind.HARDWARE_FAULT:
        return replace(logged, evidence=(*logged.evidence, *platform.evidence))
    combined = replace(platform, evidence=(*platform.evidence, *logged.evidence))
    return with_blame_of(combined, logged) if platform.culprit is None and logged.kind is platform.kind else combined


def placed(finding: Finding, state: FoldState, *, is_logged: bool) -> Finding:
    """Ties a rank or a pid to a process of this life. A log has the pids of the server's own namespace."""
    phase = Phase.SERVING if state.startup.is_ready else Phase.STARTUP if state.startup.was_seen else finding.phase
    culprit = finding.culprit
    member = _member(culprit, state, is_logged=is_logged) if culprit else None
    if culprit and member:
        found = culprit_of(view(member, state))
        gpu = found if culprit.device is None else culprit
        rank = culprit.rank if found.rank is None else found.rank
        culprit = replace(found, rank=rank, device=gpu.device, device_uuid=gpu.device_uuid)
    elif culprit and culprit.device is not None:
        culprit = replace(culprit, host=state.host)
    return replace(finding, phase=phase, culprit=culprit)


def _member(culprit: Culprit, state: FoldState, *, is_logged: bool) -> TrackedProcess | None:
    members = [member for member in state.members.values() if member.role is not Role.OTHER]

    def has_its_pid(member: TrackedProcess) -> bool:
        # Ray's driver repeats the lines of other hosts, whose pids mean nothing here.
        may_have_its_rank = culprit.rank is None or member.rank in (None, culprit.rank)
        is_comparable = may_have_its_rank or state.topology.has_several_engines
        return culprit.pid == ((is_logged and member.process.own_pid) or member.pid) and is_comparable

    by_pid = filter(has_its_pid, members)
    by_rank = (member for member in members if culprit.rank is not None and member.rank == culprit.rank)
    by_device = [
        each for each in members if each.device_readings and each.device_readings[-1][1].index == culprit.device
    ]
    return next(by_pid, None) or next(by_rank, None) or (by_device[0] if len(by_device) == 1 else None)
