"""The API server does not answer, because its event loop is blocked."""

from vllm_collectors.observations import Frame, Role
from vllm_watchdog.diagnosis.blame.path import finding_for
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.path_stall import overdue_holdup
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.views import culprit_of, view
from vllm_watchdog.verdict import Activity, Confidence, Evidence, Finding, Kind, PathStage, Phase


class FrontendStall(Rule):
    name = "frontend_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        holdup = overdue_holdup(state)
        if holdup and holdup.stage is PathStage.FRONT_END and len(state.living(Role.API)) > 1:
            return Case(finding=finding_for(holdup, state), rule=self.name, began_at=holdup.since)
        return self._find_by_silence(state)

    def _find_by_silence(self, state: FoldState) -> Case | None:
        frontend = state.frontend
        if frontend.silent_since is None or not state.startup.is_ready:
            return None
        if state.clock.between(frontend.silent_since, frontend.timed_out_at) < state.limits.stall_after:
            return None
        servers = [view(member, state) for member in state.living(Role.API)]
        blocked = [each for each in servers if each.is_steady and each.activity is not Activity.IDLE and each.frame]
        # A loop that is seen idle says that the fault is in the network or the URL.
        has_stacks = any(member.reading(state.now) for member in state.living(Role.API))
        if not blocked and (has_stacks or not frontend.answered_at):
            return None
        finding = _finding(blocked[0].frame if blocked else None, state.lasted(frontend.silent_since))
        suspects, which = (blocked, "whose loop is blocked") if blocked else (servers, "in sight")
        culprit = culprit_of(suspects[0]) if len(suspects) == 1 else None
        reason = f"It is the only API server {which}." if culprit else f"There are {len(suspects)} API servers {which}."
        return Case(
            finding=with_blame(finding, culprit, "api_stacks", reason), rule=self.name, began_at=frontend.silent_since
        )

    def is_over(self, case: Case, state: FoldState) -> bool:
        loops = (
            each.thread(PathStage.FRONT_END) for each in state.living(Role.API) if each.loop_alive_at < state.found_at
        )
        is_one_blocked = len(state.living(Role.API)) > 1 and any(loop and not loop.last.is_waiting for loop in loops)
        return state.frontend.silent_since is None and not state.frontend.is_unhealthy and not is_one_blocked

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        """The pending work is the request that a blocked loop leaves unanswered."""
        return case.finding.confidence is not Confidence.POSSIBLE


def _finding(frame: Frame | None, seconds: float) -> Finding:
    where = f"; its event loop is in {frame.name}" if frame else ""
    stacks = [Evidence("stack", f"The API server's main thread is in {describe(frame)}")] if frame else []
    return Finding(
        kind=Kind.FRONTEND_STALL,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY if frame else Confidence.POSSIBLE,
        summary=f"The API server has not answered for {seconds:.0f} s{where}.",
        evidence=(*stacks, Evidence("http", f"Every request for /metrics has timed out for {seconds:.0f} s")),
        cause=frame.name if frame else "",
        stage=PathStage.FRONT_END,
    )
