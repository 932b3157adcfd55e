"""Joins the proofs of several nodes into one fault."""

from dataclasses import replace

from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.diagnosis.memory import Basis, Case, Memory
from vllm_watchdog.diagnosis.views import capitalised, dated_peer_reports, local_views
from vllm_watchdog.verdict import Verdict

_PROOFS = (Basis.DEATH, Basis.LOG, Basis.PAUSE)
# Ages cross the network, so a smaller difference orders nothing.
_CLEARLY_EARLIER = 1.0


def earliest_proof(memory: Memory, own: Case | None) -> Case | None:
    """A cause beats a consequence, and an earlier fault a later one."""
    cases = [own] if own else []
    for report, received_at in dated_peer_reports(memory):
        began_at = received_at - report.proof_age
        # A peer still shows the fault of the group's previous life until its own server restarts.
        is_of_this_life = began_at >= memory.born_at
        is_shutdown = memory.stop_at is not None and memory.stop_at <= began_at + _CLEARLY_EARLIER
        if report.proof and is_of_this_life and not is_shutdown and not (report.proof_is_consequence and own is None):
            finding = replace(report.proof, summary=f"On {report.host}: {capitalised(report.proof.summary)}")
            cases.append(
                Case(finding=finding, basis=Basis.PEER, began_at=began_at, is_consequence=report.proof_is_consequence)
            )
    if not cases:
        return None
    first, *rest = sorted(cases, key=lambda case: (case.is_consequence, case.began_at))
    rivals = [case for case in rest if not case.is_consequence and case.began_at - first.began_at < _CLEARLY_EARLIER]
    if any(rival.finding.culprit not in (None, first.finding.culprit) for rival in rivals):
        summary = "Processes on several nodes failed at the same moment, so none is named."
        return replace(first, finding=replace(first.finding, culprit=None, summary=summary))
    return first


def node_report(memory: Memory, verdict: Verdict) -> NodeReport:
    """Only this node's own evidence, so that two nodes that ask each other echo nothing."""
    case = memory.case if memory.case and memory.case.basis in _PROOFS else None
    return NodeReport(
        host=memory.host or "",
        state=verdict.state,
        views=tuple(local_views(memory)),
        proof=case.finding if case else None,
        proof_is_consequence=case is not None and case.is_consequence,
        proof_age=memory.now - case.began_at if case else 0.0,
        flight_records=memory.flight_records,
        quiet_for=memory.now - memory.startup.advanced_at,
        topology=memory.topology,
    )
