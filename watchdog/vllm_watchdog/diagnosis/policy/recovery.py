"""Whether an incident is one to act on: by a restart, or by taking the replica out of service."""

from vllm_watchdog.diagnosis.rules.order import rule_of
from vllm_watchdog.diagnosis.state import Case, Memory
from vllm_watchdog.diagnosis.tracking.exits import is_going_down
from vllm_watchdog.diagnosis.tracking.failures import reported_failure
from vllm_watchdog.verdict import Kind, Phase

# A restart would meet the same fault, or the fault is elsewhere.
_NOT_CURED = (Kind.KV_TRANSFER_STALL, Kind.HARDWARE_FAULT, Kind.CONFIG_ERROR)


def calls_for_restart(memory: Memory) -> bool:
    after, during_startup = memory.limits.restart_after, memory.limits.restart_during_startup
    case = memory.case
    if after is None or case is None or not memory.living():
        return False
    # A hang keeps its kind when the server then fails, but what is reported then still counts.
    if any(finding and finding.kind in _NOT_CURED for finding in (case.finding, reported_failure(memory))):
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
    if is_going_down(memory) or memory.stopped():
        return True
    has_evidence_now = memory.found_at >= memory.now
    return has_evidence_now and rule_of(case).shows_stuck(case, memory, quiet_for)
