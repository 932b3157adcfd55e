"""A fatal log line, or a fault from the driver, with no progress after it."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import Observations
from vllm_watchdog.diagnosis.log_cause import only_consequences, root_cause
from vllm_watchdog.diagnosis.log_story import absorb, forget_failures
from vllm_watchdog.diagnosis.memory import FRESH_SECONDS, Basis, Case, Engine, Member, Memory
from vllm_watchdog.diagnosis.platform_faults import platform_fault
from vllm_watchdog.diagnosis.stalls import has_recovered
from vllm_watchdog.verdict import HANG_KINDS, Culprit, Finding, Phase

# Two looks at the metrics fit in this, so a server that carries on is seen to.
_PROOF_SECONDS = 2.5
_PROOF_SECONDS_ON_HEARSAY = 9.0  # a node of workers learns of progress from the engine's node
# A server that still answers this long after a request to stop was not stopping.
_LONGEST_DRAIN = 900.0


def absorb_log(memory: Memory, seen: Observations) -> Memory:
    now = memory.now
    if seen.interfaces:
        memory = replace(memory, story=replace(memory.story, interfaces=seen.interfaces))
    if seen.backlog_events:
        memory = replace(memory, backlog=absorb(memory.backlog, seen.backlog_events))
    if seen.log_events:
        story = absorb(memory.story, seen.log_events)
        if story.milestones != memory.story.milestones:
            memory = replace(memory, startup=replace(memory.startup, advanced_at=now))
        memory = replace(memory, story=story, log_cause=root_cause(story))
    if seen.xids or seen.oom_kills:
        memory = replace(memory, platform_reports=(*memory.platform_reports, *seen.xids, *seen.oom_kills)[:64])
    has_failed = memory.log_cause is not None or platform_fault(memory.platform_reports) is not None
    is_stopping = seen.stop_announced or memory.story.stop_requested
    return replace(
        memory,
        failed_at=memory.failed_at or now if has_failed else None,
        stop_at=memory.stop_at or now if is_stopping else memory.stop_at,
    )


def forget_what_it_survived(before: Memory, memory: Memory) -> Memory:
    if memory.exits():
        return memory
    if memory.stop_at is not None and memory.frontend.answered_at - memory.stop_at > _LONGEST_DRAIN:
        memory = replace(memory, stop_at=None, story=replace(memory.story, stop_requested=False))
    if memory.failed_at is None:
        return memory
    case = find_failure(memory, at_once=True)
    engines = _engines_concerned(memory, case.finding.culprit if case else None)
    has_served = any(
        # Idleness proves nothing here: a worker that raised goes back to its idle loop.
        has_recovered(replace(each, idle_at=0, delivered_at=each.delivered_after), memory.failed_at)
        for each in engines
    )
    has_served = has_served or (not memory.engines and memory.group_delivered_at > memory.failed_at)
    # Attaching to a running server also makes it ready, which is no progress.
    has_started = memory.startup.is_ready and not before.startup.is_ready and before.startup.was_seen
    if not (has_served or (has_started and before.failed_at is not None)):
        return memory
    return replace(memory, story=forget_failures(memory.story), log_cause=None, platform_reports=(), failed_at=None)


def find_failure(memory: Memory, *, at_once: bool = False) -> Case | None:
    reported = platform_fault(memory.platform_reports)
    finding = reported or memory.log_cause
    hears_of_progress = not memory.engines and memory.now - memory.group_heard_at <= FRESH_SECONDS
    seconds = _PROOF_SECONDS_ON_HEARSAY if hears_of_progress else _PROOF_SECONDS
    if finding is None or memory.failed_at is None or not (at_once or memory.waited(memory.failed_at) >= seconds):
        return None
    if not at_once and memory.incident is None and _is_still_turning(memory, _placed(finding, memory)):
        return None
    if memory.stop_at is not None and memory.stop_at < memory.failed_at:  # shutting down is noisy
        return None
    if reported and memory.log_cause:
        finding = _combined(reported, memory.log_cause)
    is_consequence = reported is None and only_consequences(memory.story)
    return Case(
        finding=_placed(finding, memory), basis=Basis.LOG, began_at=memory.failed_at, is_consequence=is_consequence
    )


def explain_from_backlog(case: Case, memory: Memory) -> Case:
    """A line from before watching began opens nothing. It can explain a stall, if one of this life's pids wrote it."""
    if case.finding.culprit is not None or not memory.backlog.failures or memory.backlog.stop_requested:
        return case
    cause = root_cause(memory.backlog)
    if cause is None or cause.kind in HANG_KINDS or cause.culprit is None or only_consequences(memory.backlog):
        return case
    writer = next((each for each in memory.living() if each.pid == each.process.own_pid == cause.culprit.pid), None)
    if writer is None:
        return case
    cause = _placed(cause, memory)
    return replace(case, finding=replace(cause, evidence=(*cause.evidence, *case.finding.evidence)))


def _engines_concerned(memory: Memory, culprit: Culprit | None) -> list[Engine]:
    return [each for key, each in memory.engines.items() if culprit is None or culprit.engine in (None, key)]


def _is_still_turning(memory: Memory, finding: Finding) -> bool:
    """Then it is about to be seen to have survived, or to stop."""
    return any(each.turned_at >= memory.table_at > 0 for each in _engines_concerned(memory, finding.culprit))


def _combined(platform: Finding, logged: Finding) -> Finding:
    """The platform knows why; the log may know where."""
    culprit = platform.culprit or (logged.culprit if logged.kind is platform.kind else None)
    return replace(platform, culprit=culprit, evidence=(*platform.evidence, *logged.evidence))


def _placed(finding: Finding, memory: Memory) -> Finding:
    """Ties a log's rank or pid to a process of this life."""
    phase = Phase.SERVING if memory.startup.is_ready else Phase.STARTUP if memory.startup.was_seen else finding.phase
    culprit = finding.culprit
    member = _member(culprit, memory) if culprit else None
    if culprit and member:
        rank = culprit.rank if member.rank is None else member.rank
        culprit = Culprit(rank=rank, pid=member.pid, host=memory.host, engine=member.engine)
    return replace(finding, phase=phase, culprit=culprit)


def _member(culprit: Culprit, memory: Memory) -> Member | None:
    members = [member for member in memory.members.values() if member.role is not Role.OTHER]
    by_pid = (
        member
        for member in members
        if culprit.pid is not None
        and culprit.pid in (member.process.own_pid, member.pid)
        # Ray's driver repeats the lines of other hosts, whose pids mean nothing here.
        and (culprit.rank is None or member.rank in (None, culprit.rank) or memory.topology.has_several_engines)
    )
    by_rank = (member for member in members if culprit.rank is not None and member.rank == culprit.rank)
    return next(by_pid, None) or next(by_rank, None)
