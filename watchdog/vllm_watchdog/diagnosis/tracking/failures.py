"""Keeps the log's story and the platform's reports, and forgets a failure that the server went on to survive."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.from_log.cause import root_cause
from vllm_watchdog.diagnosis.from_log.story import absorb, forget_failures
from vllm_watchdog.diagnosis.inputs import Observations
from vllm_watchdog.diagnosis.reasons import with_blame_of
from vllm_watchdog.diagnosis.state import Engine, Member, Memory
from vllm_watchdog.diagnosis.tracking.platform_faults import absorb_reports, platform_fault
from vllm_watchdog.diagnosis.tracking.waits import has_recovered
from vllm_watchdog.verdict import Culprit, Finding, Kind, Phase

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
        memory = absorb_reports(memory, seen.xids, seen.oom_kills)
    has_failed = memory.log_cause is not None or platform_fault(memory) is not None
    is_stopping = seen.stop_announced or memory.story.stop_requested
    return replace(
        memory,
        failed_at=memory.failed_at or now if has_failed else None,
        stop_at=memory.stop_at or now if is_stopping else memory.stop_at,
    )


def forget_what_it_survived(before: Memory, memory: Memory) -> Memory:
    if memory.stop_at is not None and memory.frontend.answered_at - memory.stop_at > _LONGEST_DRAIN:
        memory = replace(memory, stop_at=None, story=replace(memory.story, stop_requested=False))
    if memory.failed_at is None or memory.exits():
        return memory
    # Attaching to a running server also makes it ready, which is no progress.
    has_started = memory.startup.is_ready and not before.startup.is_ready and before.startup.was_seen
    has_survived = _has_served_since(memory, memory.failed_at) or (has_started and before.failed_at is not None)
    return without_failures(memory) if has_survived else memory


def without_failures(memory: Memory) -> Memory:
    return replace(memory, story=forget_failures(memory.story), log_cause=None, xids=(), oom_kills=(), failed_at=None)


def reported_failure(memory: Memory) -> Finding | None:
    """What the log and the platform report, together, tied to this life's processes."""
    platform, logged = platform_fault(memory), memory.log_cause
    finding = _combined(platform, logged) if platform and logged else platform or logged
    return finding and placed(finding, memory)


def engines_concerned(memory: Memory, finding: Finding | None) -> list[Engine]:
    number = finding.culprit.engine if finding and finding.culprit else None
    return [engine for key, engine in memory.engines.items() if number in (None, key) or key < 0]


def _has_served_since(memory: Memory, since: float) -> bool:
    if not memory.engines:
        return memory.group_delivered_at > since
    # Idleness proves nothing here: a worker that raised goes back to its idle loop.
    engines = engines_concerned(memory, reported_failure(memory))
    return any(has_recovered(replace(each, idle_at=0, delivered_at=each.delivered_after), since) for each in engines)


def _combined(platform: Finding, logged: Finding) -> Finding:
    """The platform knows why; the log may know where."""
    if logged.kind is Kind.HARDWARE_FAULT and platform.kind is not Kind.HARDWARE_FAULT:
        return replace(logged, evidence=(*logged.evidence, *platform.evidence))
    combined = replace(platform, evidence=(*platform.evidence, *logged.evidence))
    return with_blame_of(combined, logged) if platform.culprit is None and logged.kind is platform.kind else combined


def placed(finding: Finding, memory: Memory) -> Finding:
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

    def has_its_pid(member: Member) -> bool:
        # Ray's driver repeats the lines of other hosts, whose pids mean nothing here.
        may_have_its_rank = culprit.rank is None or member.rank in (None, culprit.rank)
        is_comparable = may_have_its_rank or memory.topology.has_several_engines
        return culprit.pid is not None and culprit.pid in (member.process.own_pid, member.pid) and is_comparable

    by_pid = filter(has_its_pid, members)
    by_rank = (member for member in members if culprit.rank is not None and member.rank == culprit.rank)
    return next(by_pid, None) or next(by_rank, None)
