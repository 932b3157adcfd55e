"""A process has died. This finds the death that the others followed."""

from dataclasses import replace

from vllm_collectors.observations import Exit, Role
from vllm_watchdog.diagnosis.reasons import with_blame, with_blame_of
from vllm_watchdog.diagnosis.rules.logged_failure import reported_case
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import Case, FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking.exits import (
    CLEAN,
    KILLED,
    LOG_DELAY_SECONDS,
    TOGETHER_SECONDS,
    fatal_exits,
    is_settling,
)
from vllm_watchdog.diagnosis.tracking.views import culprit_of, subject, view
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Kind, Phase

_NATIVE = {-4: "SIGILL", -6: "SIGABRT", -7: "SIGBUS", -8: "SIGFPE", -11: "SIGSEGV"}


class ProcessExit(Rule):
    name = "process_exit"
    judges_exits = True

    def find(self, state: FoldState) -> Case | None:
        if not state.exits() or is_settling(state):
            return None
        logged, fatal = reported_case(state), fatal_exits(state)
        if not fatal:
            return logged and replace(logged, rule=self.name)
        member, ended = fatal[0]
        died = _finding(member, ended, state, _doubt(fatal, logged, state))
        if logged is None:
            return Case(finding=died, rule=self.name, began_at=ended.at, is_consequence=died.culprit is None)
        death_leads = died.culprit is not None and not _explains(logged, member, ended)
        first, second = (died, logged.finding) if death_leads else (logged.finding, died)
        if first.culprit is None and first.kind is Kind.HOST_OOM:
            first = with_blame_of(first, died)
        return Case(
            finding=replace(first, evidence=(*first.evidence, *second.evidence)),
            rule=self.name,
            began_at=min(ended.at, logged.began_at),
            is_consequence=logged.is_consequence and not death_leads,
        )

    def is_over(self, case: Case, state: FoldState) -> bool:
        return not state.exits()  # a fatal one is forgotten only when new processes have taken over


def _explains(logged: Case, member: TrackedProcess, ended: Exit) -> bool:
    if logged.is_consequence or logged.finding.kind in (Kind.WORKER_DIED, Kind.NATIVE_CRASH):
        return False
    # Nothing that a survivor prints afterwards explains a worker's SIGKILL, but the kernel or the kubelet can.
    is_by_another = member.role is Role.WORKER and (logged.finding.culprit or Culprit()).pid != member.pid
    return ended.status != KILLED or not is_by_another or logged.finding.kind is Kind.HOST_OOM


def _doubt(fatal: list[tuple[TrackedProcess, Exit]], logged: Case | None, state: FoldState) -> str | None:
    """Why the first fatal exit may not be where the fault began."""
    (member, ended), *later = fatal
    earlier = [(each, other) for each, other in state.exits() if other.at < ended.at]
    if logged and _was_logged_first(logged, ended):
        return "The log shows a failure before the first death."
    if any(each.role is Role.WORKER or other.at < ended.at - TOGETHER_SECONDS for each, other in earlier):
        return "Another process had left before the first one that failed."
    if any(other.at - ended.at <= TOGETHER_SECONDS and other.status == ended.status for _, other in later):
        return "Several processes ended alike at the same moment."
    is_signal = ended.status is not None and ended.status < 0
    if not is_signal and member.role is not Role.WORKER:
        return "It was not ended by a signal, so it may have left because a process below it failed."
    if not is_signal and state.topology.may_span_nodes:
        return "It was not ended by a signal, so it may have left because of a fault on another node."
    return None


def _was_logged_first(logged: Case, ended: Exit) -> bool:
    if logged.finding.kind is Kind.NATIVE_CRASH and ended.status in _NATIVE:  # its own last words
        return False
    if ended.status in CLEAN:  # it left in answer to the failure
        return logged.began_at <= ended.at + LOG_DELAY_SECONDS
    # A rank that has lost a peer may abort, but never kills itself.
    is_victim = logged.is_consequence and ended.status != KILLED
    return logged.began_at <= ended.at - (0 if is_victim else LOG_DELAY_SECONDS)


def _finding(member: TrackedProcess, ended: Exit, state: FoldState, doubt: str | None) -> Finding:
    process, how = view(member, state), how_it_ended(ended.status)
    kind = Kind.NATIVE_CRASH if ended.status in _NATIVE else Kind.WORKER_DIED
    evidence = [Evidence("process", f"Process {member.pid} ({member.process.title}) {how}")]
    if process.frame and not doubt:
        age = max(0.0, ended.at - member.readings[-1].at)
        evidence.append(Evidence("stack", f"{age:.0f} s earlier it was in {describe(process.frame)}"))
    unnamed = f"The server died: a process {how}. Which one failed first is not visible."
    finding = Finding(
        kind=kind,
        phase=Phase.SERVING if state.startup.is_ready else Phase.STARTUP,
        confidence=Confidence.CERTAIN if ended.status is not None else Confidence.LIKELY,
        summary=unnamed if doubt else f"{subject(process)} {how}.",
        evidence=tuple(evidence),
        cause=f"status {ended.status}",
    )
    reason = doubt or "It died first, and no failure was logged before that."
    return with_blame(finding, None if doubt else culprit_of(process), "exit_order", reason)


def how_it_ended(status: int | None) -> str:
    if status is None:
        return "disappeared"
    if status >= 0:
        return f"exited with code {status}"
    return f"was killed by {'SIGKILL' if status == KILLED else _NATIVE.get(status, f'signal {-status}')}"
