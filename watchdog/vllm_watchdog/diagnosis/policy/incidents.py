"""One fault is one incident: later evidence refines it, consequences join it, progress resolves it."""

import time
from dataclasses import fields, replace

from vllm_watchdog.diagnosis.policy import history, naming
from vllm_watchdog.diagnosis.rules.order import RULES, rule_of
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.exits import is_going_down
from vllm_watchdog.verdict import HANG_KINDS, Finding, Incident, Kind, PathStage


def follow(state: FoldState, found: Case | None) -> FoldState:
    case, incident, found = state.case, state.incident, found and naming.with_suspect(found, state)
    if case is None or incident is None:
        found = _inherited_hang_that_is_ending(state) or found
        return _opened(state, found) if found else _settle_inherited(state)
    # An exit is forgotten once it is known to be harmless.
    if found is None and not state.exits() and rule_of(case).is_over(case, state):
        return resolve(state)
    case = naming.reviewed(case, state, does_a_rule_fire=found is not None)
    if found is not None:
        case, state = _refined(case, found, state), replace(state, found_at=state.now)
    incident = history.continued(incident, _incident(case, incident.id, incident.opened_at), state.now)
    return replace(state, case=case, incident=incident)


def resolve(state: FoldState, *, is_replaced: bool = False) -> FoldState:
    if state.incident is None:
        return state
    over = history.resolved(state, state.incident, is_replaced=is_replaced)
    return replace(state, case=None, incident=None, resolved=(*state.resolved, over))


def give_up(state: FoldState) -> FoldState:
    return resolve(_without_inherited(state), is_replaced=True)


def _opened(state: FoldState, case: Case) -> FoldState:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(state.now))
    incident = _incident(case, f"{stamp}-{case.finding.digest()[:6]}", state.now)
    inherited = state.inherited.incident if state.inherited and state.inherited.life == state.life else None
    if inherited:
        incident = _incident(case, inherited.id, inherited.opened_at)
        state = replace(state, inherited=None)
    return replace(state, case=case, incident=history.opened(state, incident, inherited), found_at=state.now)


def is_inherited_fault_unrefuted(state: FoldState) -> bool:
    """A blocked output handler leaves nothing for a new watcher to see, so only output clears it."""
    inherited = state.inherited
    if inherited is None or inherited.life != state.life or state.delivered_at:
        return False
    return inherited.incident.stage is PathStage.OUTPUT_HANDLER


def _settle_inherited(state: FoldState) -> FoldState:
    inherited = state.inherited
    if inherited is None or not state.table_at or is_inherited_fault_unrefuted(state):
        return state
    if inherited.life != state.life:
        return _without_inherited(state) if state.life else state  # a dead server is not over its fault
    if inherited.incident.kind is Kind.ENGINE_STALL and _does_every_engine_deliver(state, inherited.incident):
        return _without_inherited(state)
    engines = state.engines.values()
    is_well = state.startup.is_ready and bool(engines) and all(each.delivered_at or each.idle_at for each in engines)
    has_had_time = state.now - state.life_seen_at > 2 * state.limits.stall_after
    if is_well and has_had_time and not state.holdups:
        return _without_inherited(state)
    return replace(state, is_inherited_borne_out=True) if state.waits or state.holdups else state


def _does_every_engine_deliver(state: FoldState, stall: Incident) -> bool:
    """An engine that takes no new requests still delivers for the old ones."""
    is_of_its_steps = stall.stage in (None, PathStage.RANKS, PathStage.OUTPUT_THREAD)
    return is_of_its_steps and bool(state.engines) and all(each.delivered_at for each in state.engines.values())


def _inherited_hang_that_is_ending(state: FoldState) -> Case | None:
    """The server goes down before this watcher has waited out the allowance. That is no new fault."""
    inherited = state.inherited
    if inherited is None or inherited.life != state.life or not state.is_inherited_borne_out:
        return None
    hang = inherited.incident
    if not is_going_down(state) or not any(rule.name == hang.rule and rule.finds_hangs for rule in RULES):
        return None
    return Case(finding=hang, rule=hang.rule, began_at=hang.began_at or state.now)


def _without_inherited(state: FoldState) -> FoldState:
    if state.inherited is None:
        return state
    over = history.resolved_unseen(state, state.inherited.incident)
    return replace(state, inherited=None, resolved=(*state.resolved, over))


def _incident(case: Case, identity: str, opened_at: float | None) -> Incident:
    finding = {field.name: getattr(case.finding, field.name) for field in fields(Finding)}
    return Incident(
        **finding, id=identity, fingerprint=case.finding.digest(), began_at=case.began_at, opened_at=opened_at
    )


def _refined(case: Case, found: Case, state: FoldState) -> Case:
    if _says_less(found, case, state):
        return case
    old, new = case.finding, found.finding
    if (found.rule, new.kind) == (case.rule, old.kind):
        if new.culprit is None and old.culprit is not None and rule_of(case).finds_hangs:  # a sample was missed
            return case
        if new.culprit == old.culprit and old.cause:  # a spinning rank moves between frames
            found = replace(found, finding=replace(new, cause=old.cause))
    engines = tuple(sorted({*case.engines, *found.engines}))
    return replace(found, began_at=min(case.began_at, found.began_at), engines=engines)


def _says_less(found: Case, case: Case, state: FoldState) -> bool:
    """Whether what is found now merely follows from the open case."""
    new_rule, old_rule = rule_of(found), rule_of(case)
    is_ending = is_going_down(state) or state.stop_at is not None
    has_a_name = case.finding.culprit is not None
    if not old_rule.finds_hangs:
        is_the_hang_after_a_failure = new_rule.finds_hangs and (is_ending or has_a_name)
        return is_the_hang_after_a_failure or (found.is_consequence and not case.is_consequence)
    # Timeouts and kills follow a hang. Only a cause of its own, seen while all still live, says more.
    is_timeout = found.is_consequence or found.finding.kind in HANG_KINDS | {Kind.COLLECTIVE_TIMEOUT}
    gives_way = has_a_name and new_rule.yields_to_a_name and not old_rule.yields_to_a_name
    return is_ending or gives_way or (is_timeout and not new_rule.finds_hangs)
