"""A death, a fatal line or a stopped process on another node, when it came before any on this one."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.proofs import PROOFS
from vllm_watchdog.diagnosis.rules.rule import Rule, first_to_fire
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.exits import TOGETHER_SECONDS, is_going_down, is_settling
from vllm_watchdog.diagnosis.tracking.views import dated_peer_reports, peer_reports
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import Activity

# Ages cross the network, so a smaller difference orders nothing.
_CLEARLY_EARLIER = 1.0


class PeerFailure(Rule):
    """A death, a fatal line or a stopped process on another node, when it came before any on this one."""

    name = "peer_failure"
    judges_exits = True
    yields_to_a_name = True

    def find(self, state: FoldState) -> Case | None:
        """The first fault in the group: a cause beats a consequence, and an earlier fault a later one."""
        remote = list(self._reported(state))
        if not remote or is_settling(state):
            return None
        own = first_to_fire(PROOFS, state)
        cases = [own, *remote] if own else [case for case in remote if _stands_alone(case, state)]
        if not cases:
            return None
        first, *rest = sorted(cases, key=lambda case: (case.is_consequence, case.began_at))
        if any(_is_rival(case, first) for case in rest):
            summary = "Processes on several nodes failed at the same moment, so none is named."
            finding = replace(first.finding, summary=summary)
            reason = f"Two nodes name different processes, within {_CLEARLY_EARLIER:g} s of each other."
            return replace(first, finding=with_blame(finding, None, "peers", reason))
        return None if first is own else first

    def is_over(self, case: Case, state: FoldState) -> bool:
        """Whether that node, or one in its place, reports no fault any more. Silence is no recovery."""
        rank = case.finding.culprit.rank if case.finding.culprit else None

        def stands_for_it(report: NodeReport) -> bool:
            has_its_rank = any(view.rank == rank and view.activity is not Activity.DEAD for view in report.views)
            return report.host == case.host or (rank is not None and has_its_rank)

        reports = list(filter(stands_for_it, peer_reports(state)))
        is_cleared = bool(reports) and not any(report.proof for report in reports)
        return is_cleared or any(engine.delivered_after > state.found_at for engine in state.engines.values())

    def _reported(self, state: FoldState) -> Iterator[Case]:
        for report, received_at in dated_peer_reports(state):
            began_at = received_at - report.proof_age
            # A peer still shows the fault of the group's previous life until its own server restarts.
            is_of_this_life = began_at >= state.born_at
            is_shutdown = state.stop_at is not None and state.stop_at <= began_at + _CLEARLY_EARLIER
            if report.proof and is_of_this_life and not is_shutdown:
                finding = replace(report.proof, summary=f"On {report.host}: {capitalised(report.proof.summary)}")
                reason = finding.culprit_reason or f"The watchdog on {report.host} judged this, and gave no reason."
                yield Case(
                    finding=replace(finding, culprit_reason=reason),
                    rule=self.name,
                    began_at=began_at,
                    host=report.host,
                    is_consequence=report.proof_is_consequence,
                )


def _stands_alone(case: Case, state: FoldState) -> bool:
    """Whether a peer's fault counts though this node has none. What follows an orderly shutdown here is noise.

    This node must have left first: vLLM takes one down within a second of a peer's death, and that looks as orderly.
    """
    follows_a_shutdown = is_going_down(state) and state.exits()[0][1].at < case.began_at - TOGETHER_SECONDS
    return not case.is_consequence and not follows_a_shutdown


def _is_rival(case: Case, first: Case) -> bool:
    is_as_early = not case.is_consequence and case.began_at - first.began_at < _CLEARLY_EARLIER
    return is_as_early and case.finding.culprit not in (None, first.finding.culprit)
