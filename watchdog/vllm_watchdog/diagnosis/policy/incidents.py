"""One fault is one incident: later evidence refines it, consequences join it, progress resolves it."""

import time
from dataclasses import fields, replace

from vllm_watchdog.diagnosis.rules.order import rule_of
from vllm_watchdog.diagnosis.state import Case, Memory
from vllm_watchdog.diagnosis.tracking.exits import is_going_down
from vllm_watchdog.verdict import HANG_KINDS, Finding, Incident, Kind


def follow(memory: Memory, found: Case | None) -> Memory:
    case, incident = memory.case, memory.incident
    if case is None or incident is None:
        return _opened(memory, found) if found else _settle_inherited(memory)
    if found is not None:
        case = _refined(case, found, memory)
        return replace(
            memory, case=case, incident=_incident(case, incident.id, incident.opened_at), found_at=memory.now
        )
    is_over = not is_going_down(memory) and rule_of(case).is_over(case, memory)
    return resolve(memory) if is_over else memory


def resolve(memory: Memory) -> Memory:
    if memory.incident is None:
        return memory
    return replace(memory, case=None, incident=None, resolved=_with_resolved(memory, memory.incident))


def _with_resolved(memory: Memory, incident: Incident) -> tuple[Incident, ...]:
    return (*memory.resolved, replace(incident, resolved_at=memory.now))


def _opened(memory: Memory, case: Case) -> Memory:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(memory.now))
    incident = _incident(case, f"{stamp}-{case.finding.digest()[:6]}", memory.now)
    if memory.inherited and memory.inherited.life == memory.life:
        incident = _incident(case, memory.inherited.incident.id, memory.inherited.incident.opened_at)
        memory = replace(memory, inherited=None)
    return replace(memory, case=case, incident=incident, found_at=memory.now)


def _settle_inherited(memory: Memory) -> Memory:
    if memory.inherited is None or not memory.table_at:
        return memory
    is_well = bool(memory.engines) and all(each.delivered_at or each.idle_at for each in memory.engines.values())
    has_had_time = memory.now - memory.life_seen_at > 2 * memory.limits.stall_after
    if memory.inherited.life == memory.life and not (is_well and has_had_time):
        return memory
    return replace(memory, inherited=None, resolved=_with_resolved(memory, memory.inherited.incident))


def _incident(case: Case, identity: str, opened_at: float | None) -> Incident:
    finding = {field.name: getattr(case.finding, field.name) for field in fields(Finding)}
    return Incident(
        **finding, id=identity, fingerprint=case.finding.digest(), began_at=case.began_at, opened_at=opened_at
    )


def _refined(case: Case, found: Case, memory: Memory) -> Case:
    if _says_less(found, case, memory):
        return case
    old, new = case.finding, found.finding
    if (found.rule, new.kind) == (case.rule, old.kind):
        if new.culprit is None and old.culprit is not None and rule_of(case).finds_hangs:  # a sample was missed
            return case
        if new.culprit == old.culprit and old.cause:  # a spinning rank moves between frames
            found = replace(found, finding=replace(new, cause=old.cause))
    engines = tuple(sorted({*case.engines, *found.engines}))
    return replace(found, began_at=min(case.began_at, found.began_at), engines=engines)


def _says_less(found: Case, case: Case, memory: Memory) -> bool:
    """Whether what is found now merely follows from the open case."""
    new_rule, old_rule = rule_of(found), rule_of(case)
    is_ending = is_going_down(memory) or memory.stop_at is not None
    has_a_name = case.finding.culprit is not None
    if not old_rule.finds_hangs:
        is_the_hang_after_a_failure = new_rule.finds_hangs and (is_ending or has_a_name)
        return is_the_hang_after_a_failure or (found.is_consequence and not case.is_consequence)
    # Timeouts and kills follow a hang. Only a cause of its own, seen while all still live, says more.
    is_timeout = found.is_consequence or found.finding.kind in HANG_KINDS | {Kind.COLLECTIVE_TIMEOUT}
    gives_way = has_a_name and new_rule.yields_to_a_name and not old_rule.yields_to_a_name
    return is_ending or gives_way or (is_timeout and not new_rule.finds_hangs)
