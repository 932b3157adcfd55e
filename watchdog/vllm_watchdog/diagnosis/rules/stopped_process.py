"""A process in state T. It needs no timeout, and no pending work: the next request would hang."""

from collections.abc import Sequence

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking import allowances
from vllm_watchdog.diagnosis.tracking.views import culprit_of, subject, view
from vllm_watchdog.verdict import Confidence, Evidence, Finding, Hint, Kind, Phase


class StoppedProcess(Rule):
    name = "stopped_process"
    finds_hangs = True
    yields_to_a_name = True

    def find(self, state: FoldState) -> Case | None:
        stopped = state.stopped()
        since = min((member.stopped_since for member in stopped if member.stopped_since), default=None)
        if since is None or state.clock.between(since, state.table_at) < allowances.STOPPED_PROCESS:
            return None
        views = [view(member, state) for member in stopped]
        # A stop can come in the middle of a hang, so only one whose start was not seen is as old as the incident.
        seconds = state.lasted(since) if since <= state.life_seen_at else state.now - since
        finding = _finding(views, seconds, is_ready=state.startup.is_ready)
        culprit = culprit_of(views[0]) if len(views) == 1 else None
        reason = "It is the only process that is stopped." if culprit else "Several processes are stopped."
        return Case(finding=with_blame(finding, culprit, "process_state", reason), rule=self.name, began_at=since)

    def is_over(self, case: Case, state: FoldState) -> bool:
        return not state.stopped()


def _finding(views: Sequence[ProcessView], seconds: float, *, is_ready: bool) -> Finding:
    kind = Kind.FRONTEND_STALL if all(each.role is Role.API for each in views) else Kind.ENGINE_STALL
    pids = " ".join(str(each.pid) for each in views[:16])
    return Finding(
        kind=kind if is_ready else Kind.INIT_HANG,
        phase=Phase.SERVING if is_ready else Phase.STARTUP,
        confidence=Confidence.CERTAIN,
        summary=f"{subject(*views)} {'has' if len(views) == 1 else 'have'} been stopped by a signal "
        f"for {seconds:.0f} s.",
        evidence=tuple(
            Evidence(
                "process", f"Process {each.pid} is in state T" + (f", in {describe(each.frame)}" if each.frame else "")
            )
            for each in views[:8]
        ),
        hints=(
            Hint(f"Resume it with `kill -CONT {pids}`.", followed_by=0),
            Hint("Find what stopped it: a debugger, a profiler, a checkpoint tool or a terminal's job control."),
        ),
        cause="stopped",
    )
