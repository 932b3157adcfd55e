"""An engine goes on without its input or output thread. It needs no timeout, since vLLM never starts another."""

from dataclasses import replace

from vllm_watchdog.diagnosis.blame.path import finding_for
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.state import Case, FoldState, Holdup
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.diagnosis.tracking.failures import reported_failure
from vllm_watchdog.verdict import Confidence

_FOR_ITS_TRACEBACK_SECONDS = 1.0


class DeadThread(Rule):
    name = "dead_thread"

    def find(self, state: FoldState) -> Case | None:
        holdup = next((each for each in state.holdups if _is_proven(each, state)), None)
        if holdup is None:
            return None
        finding, logged = replace(finding_for(holdup, state), confidence=Confidence.CERTAIN), reported_failure(state)
        if logged:
            summary, evidence = f"{finding.summary} {logged.summary}", (*logged.evidence, *finding.evidence)
            finding = replace(finding, kind=logged.kind, summary=summary, evidence=evidence, cause=logged.cause)
        elif state.case and state.case.rule == self.name:  # the log forgets a failure when tokens follow it
            return state.case
        return Case(finding=finding, rule=self.name, began_at=holdup.since)

    def is_over(self, case: Case, state: FoldState) -> bool:
        """Only once that engine has left."""
        culprit = case.finding.culprit
        return not any(threads.ended(each) for each in state.living() if culprit is None or culprit.pid == each.pid)

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return True


def _is_proven(holdup: Holdup, state: FoldState) -> bool:
    """An engine that is shutting down, or has crashed, ends its threads too, but has left its loop by then."""
    member = holdup.member
    thread = threads.ended(member) if member and holdup.is_missing else None
    if member is None or thread is None or state.clock.since(holdup.since) < _FOR_ITS_TRACEBACK_SECONDS:
        return False
    return member.is_in_its_loop and member.readings[-1].at > max(holdup.since, thread.seen_at)
