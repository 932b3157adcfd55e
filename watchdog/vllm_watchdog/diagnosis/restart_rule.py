"""Whether an incident is one that a restart may be used on."""

from vllm_watchdog.diagnosis.memory import Basis, Memory
from vllm_watchdog.diagnosis.stalls import waits
from vllm_watchdog.verdict import Confidence, Kind, Phase

# A restart would meet the same fault, or the fault is elsewhere.
_NOT_CURED = (Kind.KV_TRANSFER_STALL, Kind.HARDWARE_FAULT, Kind.CONFIG_ERROR)


def calls_for_restart(memory: Memory, after: float, *, during_startup: bool) -> bool:
    case, incident = memory.case, memory.incident
    if case is None or incident is None or not memory.living() or incident.kind in _NOT_CURED:
        return False
    if memory.waited(case.began_at) < after or (incident.phase is Phase.STARTUP and not during_startup):
        return False
    if memory.exits() or any(member.stopped_since for member in memory.living()):
        return True
    if memory.found_at < memory.now:  # the evidence has gone missing
        return False
    if case.basis is Basis.STARTUP:
        return True
    if case.basis is Basis.FRONTEND:  # the pending work is the request that a blocked loop leaves unanswered
        return incident.confidence is not Confidence.POSSIBLE
    # A log line alone is never enough.
    return any(memory.waited(wait.since) >= min(wait.allowance, after) for wait in waits(memory).values())
