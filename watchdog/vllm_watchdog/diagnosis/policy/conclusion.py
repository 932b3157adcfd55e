"""Draws the outcome of a step from the state."""

from vllm_watchdog.diagnosis.inputs import NodeReport, ProcessView
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.diagnosis.policy.recovery import calls_for_restart, calls_for_withdrawal
from vllm_watchdog.diagnosis.policy.sampling import worth_sampling
from vllm_watchdog.diagnosis.policy.summary import verdict_of
from vllm_watchdog.diagnosis.rules.order import PROOFS, rule_of
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.views import local_views, peer_reports
from vllm_watchdog.diagnosis.tracking.waits import held_up, moved_at
from vllm_watchdog.verdict import State, Verdict


def outcome_of(state: FoldState) -> Outcome:
    own_views = tuple(local_views(state))
    verdict = verdict_of(state, [*own_views, *(view for report in peer_reports(state) for view in report.views)])
    is_suspect = verdict.state is State.SUSPECT
    return Outcome(
        at=state.now,
        verdict=verdict,
        node_report=_node_report(state, verdict, own_views),
        life=state.life,
        logged=state.backlog.facts | state.story.facts,
        processes=tuple(member.process for member in state.members.values()),
        living=tuple(member.process for member in state.living()),
        unaffected=_unaffected(state),
        sampled_at={
            member.process.life: member.readings[-1].at if member.readings else 0.0 for member in worth_sampling(state)
        },
        last_progress_at=_last_progress_at(state),
        has_listed_processes=state.table_at > 0,
        has_peers=bool(state.peers),
        is_settling=is_suspect and bool(state.exits()),
        may_be_stuck=state.incident is None and (is_suspect or bool(state.holdups) or _has_not_moved_yet(state)),
        is_restart_due=calls_for_restart(state),
        is_withdrawal_due=calls_for_withdrawal(state),
    )


def _unaffected(state: FoldState) -> frozenset[int]:
    never_moved = {key for key in state.waits if not state.engines[key].delivered_at}
    well = state.engines.keys() - held_up(state) - never_moved
    return frozenset(member.pid for member in state.living() if member.engine_key in well)


def _last_progress_at(state: FoldState) -> float:
    return max([state.startup.ready_at or state.startup.advanced_at, *moved_at(state).values()])


def _has_not_moved_yet(state: FoldState) -> bool:
    """Since watching began, an engine with work has never advanced, or the port has never answered."""
    unmoved = (each for each in state.engines.values() if not each.moved_at)
    is_silent = state.launch.serves_http and not (state.frontend.answered_at or state.frontend.closed_since)
    return is_silent or any(each.pending_since for each in unmoved)


def _node_report(state: FoldState, verdict: Verdict, views: tuple[ProcessView, ...]) -> NodeReport:
    """What the peers are told. It holds only this node's own evidence, so that two nodes echo nothing."""
    case = state.case if state.case and rule_of(state.case) in PROOFS else None
    return NodeReport(
        host=state.host or "",
        state=verdict.state,
        views=views,
        proof=case.finding if case else None,
        proof_is_consequence=case is not None and case.is_consequence,
        proof_age=state.now - case.began_at if case else 0.0,
        flight_records=state.flight_records,
        quiet_for=state.now - state.startup.advanced_at,
        topology=state.topology,
        engines_still_for=tuple((key, state.now - at) for key, at in moved_at(state).items() if at),
    )
