"""The rules for requests that stop at a stage of their path outside the engine's steps."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.blame.path import finding_for
from vllm_watchdog.diagnosis.rules.rule import Rule, last_seen_faulty
from vllm_watchdog.diagnosis.state import Case, FoldState, Holdup
from vllm_watchdog.diagnosis.tracking import allowances, threads
from vllm_watchdog.diagnosis.tracking.failures import reported_failure
from vllm_watchdog.verdict import Confidence, PathStage


class FrontendStall(Rule):
    """An API server answers nobody, because its event loop is blocked."""

    name = "frontend_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        holdup = _overdue(state)
        return _case(self, holdup, state) if holdup and holdup.stage is PathStage.FRONT_END else None

    def is_over(self, case: Case, state: FoldState) -> bool:
        loops = (
            each.thread(PathStage.FRONT_END) for each in state.living(Role.API) if each.loop_alive_at < state.found_at
        )
        is_one_blocked = len(state.living(Role.API)) > 1 and any(loop and not loop.last.is_waiting for loop in loops)
        return state.frontend.silent_since is None and not state.frontend.is_unhealthy and not is_one_blocked

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        """The pending work is the request that a blocked loop leaves unanswered."""
        return case.finding.confidence is not Confidence.POSSIBLE


class PathStall(Rule):
    """Any other stage is held up for longer than its allowance, or a canary goes unanswered."""

    name = "path_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        holdup = _overdue(state)
        return _case(self, holdup, state) if holdup and holdup.stage is not PathStage.FRONT_END else None

    def is_over(self, case: Case, state: FoldState) -> bool:
        stage, since = case.finding.stage, last_seen_faulty(state)
        culprit = case.finding.culprit
        if any(each.stage is stage and each.since <= since for each in state.holdups):
            return False
        members = [each for each in state.living() if culprit is None or culprit.pid == each.pid]
        own = [each for member in members for each in member.threads if each.last.stage is stage]
        if own and stage is not PathStage.SCHEDULER and all(each.last.is_waiting for each in own):
            return True
        is_heard = stage in (PathStage.OUTPUT_HANDLER, PathStage.SCHEDULER) and state.traffic.changed_at > since
        delivered = (
            each.delivered_at for key, each in state.engines.items() if not culprit or culprit.engine in (None, key)
        )
        return is_heard or state.is_at_rest or max((state.canary.answered_at, *delivered)) > since

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return True


class DeadThread(Rule):
    """An engine goes on without its input or output thread. It needs no timeout, since vLLM never starts another."""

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
        culprit = case.finding.culprit
        return not any(threads.ended(each) for each in state.living() if culprit is None or culprit.pid == each.pid)

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return True


def _is_proven(holdup: Holdup, state: FoldState) -> bool:
    """Whether a thread has ended in an engine that is still in its loop, and so is neither stopping nor crashing."""
    member = holdup.member
    thread = threads.ended(member) if member and holdup.lacks_its_thread else None
    if member is None or thread is None or state.held_for(holdup) < allowances.DEAD_THREAD:
        return False
    return member.is_in_its_loop and member.readings[-1].at > max(holdup.since, thread.seen_at)


def _overdue(state: FoldState) -> Holdup | None:
    """The most telling holdup that can be an incident, once its own time is up or that of one which it may cause."""
    if not any(state.held_for(each) >= each.allowance for each in state.holdups):
        return None
    return next(each for each in state.holdups if state.held_for(each) >= each.allowance / 2)


def _case(rule: Rule, holdup: Holdup, state: FoldState) -> Case:
    return Case(finding=finding_for(holdup, state), rule=rule.name, began_at=holdup.since)
