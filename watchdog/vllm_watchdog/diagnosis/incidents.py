"""One fault is one incident: later evidence refines it, consequences join it, progress resolves it."""

import time
from dataclasses import fields, replace

from vllm_watchdog.diagnosis.memory import Basis, Case, Memory
from vllm_watchdog.diagnosis.stalls import UNDELIVERED, has_recovered
from vllm_watchdog.diagnosis.startup_hangs import advanced_at
from vllm_watchdog.verdict import HANG_KINDS, Finding, Incident, Kind

_HANGS = (Basis.STALL, Basis.PAUSE, Basis.FRONTEND, Basis.STARTUP)


def follow(memory: Memory, found: Case | None) -> Memory:
    case, incident = memory.case, memory.incident
    if case is None or incident is None:
        return _opened(memory, found) if found else _settle_inherited(memory)
    if found is not None:
        case = _refined(case, found, memory)
        return replace(
            memory, case=case, incident=_incident(case, incident.id, incident.opened_at), found_at=memory.now
        )
    return resolve(memory) if _is_over(case, memory) else memory


def resolve(memory: Memory) -> Memory:
    if memory.incident is None:
        return memory
    return replace(memory, case=None, incident=None, resolved=replace(memory.incident, resolved_at=memory.now))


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
    return replace(memory, inherited=None, resolved=replace(memory.inherited.incident, resolved_at=memory.now))


def _incident(case: Case, identity: str, opened_at: float | None) -> Incident:
    finding = {field.name: getattr(case.finding, field.name) for field in fields(Finding)}
    return Incident(
        **finding, id=identity, fingerprint=case.finding.digest(), began_at=case.began_at, opened_at=opened_at
    )


def _refined(case: Case, found: Case, memory: Memory) -> Case:
    old, new = case.finding, found.finding
    is_ending = bool(memory.exits()) or memory.stop_at is not None
    if case.basis in _HANGS and not case.is_consequence:
        # Timeouts and kills follow a hang. Only a cause of its own, seen while all still live, says more.
        is_timeout = found.is_consequence or new.kind in HANG_KINDS or new.kind is Kind.COLLECTIVE_TIMEOUT
        is_later_pause = found.basis in (Basis.PAUSE, Basis.PEER) and case.basis is not Basis.PAUSE and old.culprit
        if is_ending or is_later_pause or (found.basis not in _HANGS and is_timeout):
            return case
    elif (found.basis in _HANGS and (is_ending or old.culprit)) or (found.is_consequence and not case.is_consequence):
        return case
    if (found.basis, new.kind) == (case.basis, old.kind):
        if new.culprit is None and old.culprit is not None and case.basis in _HANGS:  # a sample was missed
            return case
        if new.culprit == old.culprit and old.cause:  # a spinning rank moves between frames
            found = replace(found, finding=replace(new, cause=old.cause))
    engines = tuple(sorted({*case.engines, *found.engines}))
    return replace(found, began_at=min(case.began_at, found.began_at), engines=engines)


def _is_over(case: Case, memory: Memory) -> bool:
    """The rule no longer fires. That may be for lack of evidence, so most need to see progress too."""
    since = memory.found_at
    if case.basis is Basis.DEATH or memory.exits():
        return False
    if case.basis is Basis.STALL:
        engines = [memory.engines[key] for key in case.engines if key in memory.engines]
        turning_counts = case.finding.cause != UNDELIVERED
        return all(has_recovered(engine, since - 1.0, turning_counts=turning_counts) for engine in engines)
    if case.basis is Basis.PEER:
        is_cleared = all(each.report and each.report.proof is None for each in memory.peers.values())
        return is_cleared or any(engine.delivered_after > since for engine in memory.engines.values())
    return {
        Basis.PAUSE: not any(member.stopped_since for member in memory.living()),
        Basis.LOG: memory.failed_at is None,
        Basis.FRONTEND: memory.frontend.silent_since is None and not memory.frontend.is_unhealthy,
        Basis.STARTUP: memory.startup.is_ready or advanced_at(memory) > since - 1.0,
    }[case.basis]
