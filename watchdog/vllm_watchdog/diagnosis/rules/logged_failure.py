"""The rules for failures that are reported, by vLLM or its platform."""

from vllm_watchdog.diagnosis.from_log.cause import only_consequences
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking import allowances
from vllm_watchdog.diagnosis.tracking.failures import engines_concerned, reported_failure
from vllm_watchdog.diagnosis.tracking.peers import is_engines_node_heard
from vllm_watchdog.diagnosis.tracking.platform_faults import platform_fault
from vllm_watchdog.verdict import Confidence, Evidence, Finding, Kind, Phase


class LoggedFailure(Rule):
    """A fatal line in the log, or a fault that the driver or the kernel reports, with no progress after it."""

    name = "logged_failure"

    def find(self, state: FoldState) -> Case | None:
        case = reported_case(state)
        hears_of_progress = not state.engines and is_engines_node_heard(state)
        seconds = allowances.LOGGED_FAILURE_OF_WORKERS if hears_of_progress else allowances.LOGGED_FAILURE
        if case is None or state.clock.since(case.began_at) < seconds:
            return None
        # An engine that still turns is about to be seen to have survived, or to stop.
        still_turns = any(each.turned_at >= state.table_at > 0 for each in engines_concerned(state, case.finding))
        return None if still_turns and state.incident is None else case

    def is_over(self, case: Case, state: FoldState) -> bool:
        return state.failed_at is None


class DeadEngine(Rule):
    """With no process in sight, /health is all that shows a dead engine."""

    name = "dead_engine"

    def find(self, state: FoldState) -> Case | None:
        if state.life is not None or not state.frontend.is_unhealthy:
            return None
        finding = Finding(
            kind=Kind.WORKER_DIED,
            phase=Phase.SERVING,
            confidence=Confidence.POSSIBLE,
            summary="vLLM's /health says that its engine is dead.",
            evidence=(Evidence("http", "GET /health answered 503"),),
            cause="health",
        )
        finding = with_blame(finding, None, "health", "None of the server's processes can be seen.")
        return Case(finding=finding, rule=self.name, began_at=state.frontend.answered_at, is_consequence=True)

    def is_over(self, case: Case, state: FoldState) -> bool:
        return state.frontend.silent_since is None and not state.frontend.is_unhealthy

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return False


def reported_case(state: FoldState) -> Case | None:
    """The failure that has been reported, without waiting to see whether the server carries on."""
    if state.failed_at is None or (finding := reported_failure(state)) is None:
        return None
    if state.stop_at is not None and state.stop_at < state.failed_at:  # shutting down is noisy
        return None
    is_consequence = platform_fault(state) is None and only_consequences(state.story)
    return Case(finding=finding, rule=LoggedFailure.name, began_at=state.failed_at, is_consequence=is_consequence)
