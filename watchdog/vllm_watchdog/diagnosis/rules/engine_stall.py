"""A stall while serving: work pending and nothing advancing."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.blame.hearing import find_blame
from vllm_watchdog.diagnosis.blame.scene import scene_of
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.earlier_lines import explained_by_earlier_lines
from vllm_watchdog.diagnosis.rules.rule import Rule, last_seen_faulty
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, Case, FoldState
from vllm_watchdog.diagnosis.tracking.platform_faults import xids_since
from vllm_watchdog.diagnosis.tracking.views import all_views, peer_reports, views_of_engines
from vllm_watchdog.diagnosis.tracking.waits import Wait, advancing_despite, has_recovered, held_up, waits
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Activity, Confidence, Culprit, Evidence, Finding, Kind, Phase

_UNDELIVERED = "undelivered"


class EngineStall(Rule):
    name = "engine_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        pending = waits(state)
        overdue = {key: wait for key, wait in pending.items() if state.waited(wait.since) >= wait.allowance}
        if not overdue:
            return None
        wait = min(overdue.values(), key=lambda each: each.since)
        seconds = max(state.now - wait.since, state.waited(wait.since))
        # Engines in lockstep stop within moments of each other, and are judged together.
        together = overdue.keys() | (held_up(state) - advancing_despite(wait, state))
        keys = tuple(key for key in pending if key in together)
        finding = _undelivered(state, keys, wait, seconds) if wait.is_turning else _stuck(state, keys, wait, seconds)
        xids = xids_since(state, wait.since - FRESH_SECONDS)
        finding = replace(finding, evidence=(*finding.evidence, *xids, *_gauges(state, keys, seconds)))
        return Case(
            finding=explained_by_earlier_lines(finding, state), rule=self.name, began_at=wait.since, engines=keys
        )

    def is_over(self, case: Case, state: FoldState) -> bool:
        engines = [state.engines[key] for key in case.engines if key in state.engines]
        turning_counts = case.finding.cause != _UNDELIVERED
        return all(has_recovered(each, last_seen_faulty(state), turning_counts=turning_counts) for each in engines)


def _stuck(state: FoldState, keys: tuple[int, ...], wait: Wait, seconds: float) -> Finding:
    is_one_of_several = len(keys) == 1 and keys[0] >= 0 and len(state.engines) > 1
    subject = f"Engine {keys[0]}" if is_one_of_several else "The engine"
    finding = Finding(
        kind=wait.kind,
        phase=Phase.SERVING,
        confidence=Confidence.POSSIBLE,
        summary=f"{subject} has had requests and made no progress for {seconds:.0f} s.",
        advice=advice_for(wait.kind),
    )
    advancing = advancing_despite(wait, state)
    keys = (*keys, *(_at_work_on_peers(state) - advancing))
    scene = scene_of(state, views_of_engines(state, keys), _ranks_involved(state, keys))
    # Engines in lockstep never advance apart, so one that does shows that these wait for no other.
    return find_blame(finding, replace(scene, do_others_advance=bool(advancing - set(keys))), seconds)


def _at_work_on_peers(state: FoldState) -> set[int]:
    """Under external or hybrid load balancing, this node's metrics leave out the engines that its own may wait for."""
    return {
        view.engine
        for report in peer_reports(state)
        for view in report.views
        if view.role is Role.ENGINE and view.engine is not None and view.engine not in state.engines
        if view.activity is not Activity.IDLE
    }


def _ranks_involved(state: FoldState, keys: tuple[int, ...]) -> int | None:
    engines, ranks_per_engine = state.topology.engines, state.topology.ranks_per_engine
    if engines is None or ranks_per_engine is None:
        return None
    # An engine out of sight may be the one that these wait for.
    unseen_engines = max(0, engines - sum(view.role is Role.ENGINE for view in all_views(state)))
    return ranks_per_engine * (len(keys) + unseen_engines)


def _undelivered(state: FoldState, keys: tuple[int, ...], wait: Wait, seconds: float) -> Finding:
    is_remote = wait.kind is Kind.KV_TRANSFER_STALL
    problem = "Requests have waited for a remote KV cache" if is_remote else "The engine has run without any output"
    finding = Finding(
        kind=wait.kind,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY,
        summary=f"{problem} for {seconds:.0f} s.",
        advice=advice_for(wait.kind),
        cause=_UNDELIVERED,
    )
    if is_remote:
        return with_blame(finding, None, "metrics", "The wait is for another server.")
    if len(keys) == 1 and keys[0] >= 0 and len(state.engines) > 1:
        return with_blame(finding, Culprit(engine=keys[0]), "metrics", "It is the only engine that delivers nothing.")
    return with_blame(finding, None, "metrics", "The engine's loop turns, so no process is stuck.")


def _gauges(state: FoldState, keys: tuple[int, ...], seconds: float) -> list[Evidence]:
    return [
        Evidence(
            "metrics",
            f"Engine {key}: {metrics.running:.0f} running and {metrics.waiting:.0f} waiting at its last step; "
            f"token counters and cache usage flat for {seconds:.0f} s",
        )
        for key in keys[:4]
        if (metrics := state.engines[key].metrics)
    ]
