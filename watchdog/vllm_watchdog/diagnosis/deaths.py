"""Finds the death that the others followed."""

from dataclasses import replace

from vllm_collectors.observations import Exit, Role
from vllm_watchdog.diagnosis.endings import CLEAN, KILLED, LOG_DELAY_SECONDS, TOGETHER_SECONDS, fatal_exits, is_settling
from vllm_watchdog.diagnosis.failures import find_failure
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.memory import Basis, Case, Member, Memory
from vllm_watchdog.diagnosis.views import capitalised, culprit_of, name, view
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Kind, Phase

_NATIVE = {-4: "SIGILL", -6: "SIGABRT", -7: "SIGBUS", -8: "SIGFPE", -11: "SIGSEGV"}


def find_death(memory: Memory) -> Case | None:
    exits = memory.exits()
    if not exits or is_settling(memory):
        return None
    logged = find_failure(memory, at_once=True)
    fatal = fatal_exits(memory)
    if not fatal:
        return replace(logged, basis=Basis.DEATH) if logged else None
    member, ended = fatal[0]
    is_root_cause = not (logged and _was_logged_first(logged, ended)) and _went_first(fatal, exits[0][1], memory)
    died = _finding(member, ended, memory, is_root_cause=is_root_cause)
    if logged is None:
        return Case(finding=died, basis=Basis.DEATH, began_at=ended.at, is_consequence=died.culprit is None)
    explains = not logged.is_consequence and logged.finding.kind not in (Kind.WORKER_DIED, Kind.NATIVE_CRASH)
    # Nothing that a survivor prints afterwards explains a worker's SIGKILL, but the kernel or the kubelet can.
    is_by_another = member.role is Role.WORKER and (logged.finding.culprit or Culprit()).pid != member.pid
    explains = explains and (ended.status != KILLED or not is_by_another or logged.finding.kind is Kind.HOST_OOM)
    first, second = (died, logged.finding) if died.culprit and not explains else (logged.finding, died)
    culprit = first.culprit or (died.culprit if first.kind is Kind.HOST_OOM else None)
    return Case(
        finding=replace(first, culprit=culprit, evidence=(*first.evidence, *second.evidence)),
        basis=Basis.DEATH,
        began_at=min(ended.at, logged.began_at),
        is_consequence=logged.is_consequence and first is not died,
    )


def _was_logged_first(logged: Case, ended: Exit) -> bool:
    if logged.finding.kind is Kind.NATIVE_CRASH and ended.status in _NATIVE:  # its own last words
        return False
    if ended.status in CLEAN:  # it left in answer to the failure
        return logged.began_at <= ended.at + LOG_DELAY_SECONDS
    # A rank that has lost a peer may abort, but never kills itself.
    is_victim = logged.is_consequence and ended.status != KILLED
    return logged.began_at <= ended.at - (0 if is_victim else LOG_DELAY_SECONDS)


def _went_first(fatal: list[tuple[Member, Exit]], first: Exit, memory: Memory) -> bool:
    (_, ended), *later = fatal
    another_rank_went = any(each.role is Role.WORKER and other.at < ended.at for each, other in memory.exits())
    if another_rank_went or first.at < ended.at - TOGETHER_SECONDS:
        return False
    if any(other.at - ended.at <= TOGETHER_SECONDS and other.status == ended.status for _, other in later):
        return False
    # An exit code can be the answer to a fault on another node, or in a child that was never identified.
    is_signal = ended.status is not None and ended.status < 0
    is_spread = memory.launch.nodes > 1 or memory.launch.uses_ray or bool(memory.peers)
    return is_signal or (fatal[0][0].role is Role.WORKER and not is_spread)


def _finding(member: Member, ended: Exit, memory: Memory, *, is_root_cause: bool) -> Finding:
    process, how = view(member, memory), _how(ended.status)
    kind = Kind.NATIVE_CRASH if ended.status in _NATIVE else Kind.WORKER_DIED
    evidence = [Evidence("process", f"Process {member.pid} ({member.process.title}) {how}")]
    if process.frame and is_root_cause:
        age = max(0.0, ended.at - member.readings[-1].at)
        evidence.append(Evidence("stack", f"{age:.0f} s earlier it was in {describe(process.frame)}"))
    return Finding(
        kind=kind,
        phase=Phase.SERVING if memory.startup.is_ready else Phase.STARTUP,
        confidence=Confidence.CERTAIN if ended.status is not None else Confidence.LIKELY,
        summary=f"{capitalised(name(process))} {how}."
        if is_root_cause
        else f"The server died: a process {how}. Which one failed first is not visible.",
        culprit=culprit_of(process) if is_root_cause else None,
        evidence=tuple(evidence),
        advice=advice_for(kind),
        cause=f"status {ended.status}",
    )


def _how(status: int | None) -> str:
    if status is None:
        return "disappeared"
    if status >= 0:
        return f"exited with code {status}"
    return f"was killed by {'SIGKILL' if status == KILLED else _NATIVE.get(status, f'signal {-status}')}"
