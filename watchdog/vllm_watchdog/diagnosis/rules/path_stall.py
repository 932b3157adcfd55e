"""Requests stop at a stage of their path outside the engine's steps."""

from vllm_watchdog.diagnosis.blame.path import finding_for
from vllm_watchdog.diagnosis.rules.rule import Rule, last_seen_faulty
from vllm_watchdog.diagnosis.state import Case, FoldState, Holdup
from vllm_watchdog.verdict import PathStage


class PathStall(Rule):
    name = "path_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        holdup = overdue_holdup(state)
        if holdup is None or holdup.stage is PathStage.FRONT_END:  # that is for `frontend_stall`
            return None
        return Case(finding=finding_for(holdup, state), rule=self.name, began_at=holdup.since)

    def is_over(self, case: Case, state: FoldState) -> bool:
        stage, since = case.finding.stage, last_seen_faulty(state)
        culprit = case.finding.culprit
        if any(each.stage is stage and each.since <= since for each in state.holdups):
            return False
        members = [each for each in state.living() if culprit is None or culprit.pid == each.pid]
        threads = [each for member in members for each in member.threads if each.last.stage is stage]
        if threads and stage is not PathStage.SCHEDULER and all(each.last.is_waiting for each in threads):
            return True
        is_heard = stage in (PathStage.OUTPUT_HANDLER, PathStage.SCHEDULER) and state.traffic.heard_at > since
        delivered = (
            each.delivered_at for key, each in state.engines.items() if not culprit or culprit.engine in (None, key)
        )
        return is_heard or state.is_at_rest or max((state.canary.answered_at, *delivered)) > since

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return True


def overdue_holdup(state: FoldState) -> Holdup | None:
    """The most telling one that can be an incident, once its own time is up or that of one which it may cause."""
    serious = [each for each in state.holdups if each.allowance is not None]
    is_due = any(state.clock.since(each.since) >= (each.allowance or 0) for each in serious)
    lasting = (each for each in serious if state.clock.since(each.since) >= (each.allowance or 0) / 2)
    return next(lasting) if is_due else None
