"""Whether an incident is one to act on: by a restart, or by taking the replica out of service."""

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.memory import Basis, Case, Memory
from vllm_watchdog.diagnosis.stalls import waits
from vllm_watchdog.verdict import Confidence, Kind, Phase

# A restart would meet the same fault, or the fault is elsewhere.
_NOT_CURED = (Kind.KV_TRANSFER_STALL, Kind.HARDWARE_FAULT, Kind.CONFIG_ERROR)


def calls_for_restart(memory: Memory) -> bool:
    after, during_startup = memory.limits.restart_after, memory.limits.restart_during_startup
    case = memory.case
    if after is None or case is None or case.finding.kind in _NOT_CURED or not memory.living():
        return False
    if memory.waited(case.began_at) < after or (case.finding.phase is Phase.STARTUP and not during_startup):
        return False
    return _is_stuck(memory, case, max(after, memory.limits.stall_after))


def calls_for_withdrawal(memory: Memory) -> bool:
    """Not for a remote cache: every replica waits for the same one."""
    case = memory.case
    if case is None or case.finding.kind is Kind.KV_TRANSFER_STALL:
        return False
    return _is_stuck(memory, case, memory.limits.stall_after)


def _is_stuck(memory: Memory, case: Case, quiet_for: float) -> bool:
    if memory.exits() or any(each.stopped_since for each in memory.living(Role.API, Role.ENGINE, Role.WORKER)):
        return True
    if memory.found_at < memory.now:  # the evidence has gone missing
        return False
    if case.basis is Basis.STARTUP:
        return True
    if case.basis is Basis.FRONTEND:  # the pending work is the request that a blocked loop leaves unanswered
        return case.finding.confidence is not Confidence.POSSIBLE
    # A log line alone is never enough.
    return any(memory.waited(wait.since) >= min(wait.allowance, quiet_for) for wait in waits(memory).values())
