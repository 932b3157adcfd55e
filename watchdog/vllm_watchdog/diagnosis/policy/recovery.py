"""Whether an incident is one to act on: by a restart, or by taking the replica out of service."""

from vllm_watchdog.diagnosis.rules.order import rule_of
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.exits import is_going_down
from vllm_watchdog.diagnosis.tracking.failures import reported_failure
from vllm_watchdog.verdict import Kind, Phase

# A restart would meet the same fault, or the fault is elsewhere.
_NOT_CURED = (Kind.KV_TRANSFER_STALL, Kind.HARDWARE_FAULT, Kind.CONFIG_ERROR)


def calls_for_restart(state: FoldState) -> bool:
    after, during_startup = state.limits.restart_after, state.limits.restart_during_startup
    case = state.case
    if after is None or case is None or not state.living():
        return False
    # A hang keeps its kind when the server then fails, but what is reported then still counts.
    if any(finding and finding.kind in _NOT_CURED for finding in (case.finding, reported_failure(state))):
        return False
    if state.clock.since(case.began_at) < after or (case.finding.phase is Phase.STARTUP and not during_startup):
        return False
    return _is_stuck(state, case, max(after, state.limits.stall_after))


def calls_for_withdrawal(state: FoldState) -> bool:
    """Whether to take the replica out of service. Not for a remote cache: every replica waits for the same one."""
    case = state.case
    if case is None or case.finding.kind is Kind.KV_TRANSFER_STALL:
        return False
    return _is_stuck(state, case, state.limits.stall_after)


def _is_stuck(state: FoldState, case: Case, quiet_for: float) -> bool:
    if is_going_down(state) or state.stopped():
        return True
    has_evidence_now = state.found_at >= state.now
    return has_evidence_now and rule_of(case).shows_stuck(case, state, quiet_for)
