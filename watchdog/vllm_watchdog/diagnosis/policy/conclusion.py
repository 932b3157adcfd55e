"""Draws the outcome of a step from the state."""

from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.diagnosis.policy.recovery import calls_for_restart, calls_for_withdrawal
from vllm_watchdog.diagnosis.policy.sampling import worth_sampling
from vllm_watchdog.diagnosis.policy.summary import verdict_of
from vllm_watchdog.diagnosis.rules.order import PROOFS, rule_of
from vllm_watchdog.diagnosis.state import Memory
from vllm_watchdog.diagnosis.tracking.views import local_views
from vllm_watchdog.verdict import State, Verdict


def outcome_of(memory: Memory) -> Outcome:
    verdict = verdict_of(memory)
    is_suspect = verdict.state is State.SUSPECT
    return Outcome(
        at=memory.now,
        verdict=verdict,
        node_report=_node_report(memory, verdict),
        life=memory.life,
        processes=tuple(member.process for member in memory.members.values()),
        living=tuple(member.process for member in memory.living()),
        sampled_at={
            member.process.life: member.readings[-1].at if member.readings else 0.0 for member in worth_sampling(memory)
        },
        last_progress_at=_last_progress_at(memory),
        has_listed_processes=memory.table_at > 0,
        has_peers=bool(memory.peers),
        is_settling=is_suspect and bool(memory.exits()),
        may_be_stuck=memory.incident is None and (is_suspect or _has_not_moved_yet(memory)),
        is_restart_due=calls_for_restart(memory),
        is_withdrawal_due=calls_for_withdrawal(memory),
    )


def _last_progress_at(memory: Memory) -> float:
    moments = (at for engine in memory.engines.values() for at in (engine.delivered_at, engine.turned_at))
    return max([memory.startup.ready_at or memory.startup.advanced_at, *moments])


def _has_not_moved_yet(memory: Memory) -> bool:
    """Since watching began, an engine with work has never advanced, or the port has never answered."""
    unmoved = (each for each in memory.engines.values() if not (each.delivered_at or each.turned_at))
    is_silent = memory.launch.serves_http and not (memory.frontend.answered_at or memory.frontend.closed_since)
    return is_silent or any(each.pending_since for each in unmoved)


def _node_report(memory: Memory, verdict: Verdict) -> NodeReport:
    """Only this node's own evidence, so that two nodes that ask each other echo nothing."""
    case = memory.case if memory.case and rule_of(memory.case) in PROOFS else None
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
