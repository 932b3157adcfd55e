"""A fatal line in the log, or a fault that the driver or the kernel reports, with no progress after it."""

from vllm_collectors.intervals import PEER_INTERVAL, URGENT_INTERVAL
from vllm_watchdog.diagnosis.from_log.cause import only_consequences
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, Case, Memory
from vllm_watchdog.diagnosis.tracking.failures import engines_concerned, reported_failure
from vllm_watchdog.diagnosis.tracking.platform_faults import platform_fault

# Two looks at the metrics fit in this, so a server that carries on is seen to.
_PROOF_SECONDS = 2.5 * URGENT_INTERVAL
_PROOF_SECONDS_FOR_WORKERS = 4.5 * PEER_INTERVAL  # a node of workers learns of progress from the engine's node


class LoggedFailure(Rule):
    name = "logged_failure"

    def find(self, memory: Memory) -> Case | None:
        case = reported_case(memory)
        hears_of_progress = not memory.engines and memory.now - memory.group_heard_at <= FRESH_SECONDS
        seconds = _PROOF_SECONDS_FOR_WORKERS if hears_of_progress else _PROOF_SECONDS
        if case is None or memory.waited(case.began_at) < seconds:
            return None
        # An engine that still turns is about to be seen to have survived, or to stop.
        still_turns = any(each.turned_at >= memory.table_at > 0 for each in engines_concerned(memory, case.finding))
        return None if still_turns and memory.incident is None else case

    def is_over(self, case: Case, memory: Memory) -> bool:
        return memory.failed_at is None


def reported_case(memory: Memory) -> Case | None:
    """Without waiting to see whether the server carries on."""
    if memory.failed_at is None or (finding := reported_failure(memory)) is None:
        return None
    if memory.stop_at is not None and memory.stop_at < memory.failed_at:  # shutting down is noisy
        return None
    is_consequence = platform_fault(memory) is None and only_consequences(memory.story)
    return Case(finding=finding, rule=LoggedFailure.name, began_at=memory.failed_at, is_consequence=is_consequence)
