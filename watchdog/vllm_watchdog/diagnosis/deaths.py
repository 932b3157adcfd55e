"""Tells a crash from a shutdown, and finds the death that the others followed."""

import signal
from dataclasses import replace

from vllm_collectors.observations import Exit, Role
from vllm_watchdog.diagnosis.advice import advice_for
from vllm_watchdog.diagnosis.failures import find_failure
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.memory import Basis, Case, Member, Memory, Startup
from vllm_watchdog.diagnosis.views import capitalised, culprit_of, name, view
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Kind, Phase

SETTLE_SECONDS = 1.5
_TOGETHER_SECONDS = 0.4
_LOG_DELAY_SECONDS = 1.0
_CARRIED_ON_SECONDS = 3.0
_SCALED_DOWN_SECONDS = 10.0
_SLOWEST_SHUTDOWN = 30.0

# Linux's numbers: `diagnose` replays bundles on any system.
_KILLED = -9
_NATIVE = {-4: "SIGILL", -6: "SIGABRT", -7: "SIGBUS", -8: "SIGFPE", -11: "SIGSEGV"}
_CLEAN = (0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def find_death(memory: Memory) -> Case | None:
    exits = memory.exits()
    if not exits or is_settling(memory):
        return None
    logged = find_failure(memory, at_once=True)
    fatal = [(member, ended) for member, ended in exits if _is_fatal(member, ended, memory)]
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
    explains = explains and (ended.status != _KILLED or not is_by_another or logged.finding.kind is Kind.HOST_OOM)
    first, second = (died, logged.finding) if died.culprit and not explains else (logged.finding, died)
    culprit = first.culprit or (died.culprit if first.kind is Kind.HOST_OOM else None)
    return Case(
        finding=replace(first, culprit=culprit, evidence=(*first.evidence, *second.evidence)),
        basis=Basis.DEATH,
        began_at=min(ended.at, logged.began_at),
        is_consequence=logged.is_consequence and first is not died,
    )


def is_settling(memory: Memory) -> bool:
    """The last lines, the other exits and the peers' reports are still on their way."""
    seconds = 2 * SETTLE_SECONDS if memory.peers else SETTLE_SECONDS
    return any(memory.now - ended.at < seconds for _, ended in memory.exits()[:1])


def ended_cleanly(memory: Memory) -> bool:
    """Asked only when no exit is fatal."""
    exits = memory.exits()
    closed_since = memory.frontend.closed_since
    closed_first = bool(exits and memory.startup.is_ready and closed_since and closed_since < exits[0][1].at)
    was_torn_down = any(member.role is Role.WORKER and ended.status == _KILLED for member, ended in exits)
    began_cleanly = any(ended.status in _CLEAN for _, ended in exits[:1])
    return memory.stop_at is not None or closed_first or was_torn_down or began_cleanly


def forget_scale_down(memory: Memory) -> Memory:
    """An engine that leaves in good order is no fault, if others serve on or a script goes on to build the next."""
    exits = memory.exits()
    if not exits or memory.incident or memory.now - exits[-1][1].at < _SCALED_DOWN_SECONDS:
        return memory
    serves_on = memory.frontend.answered_at - exits[-1][1].at >= _SCALED_DOWN_SECONDS and all(
        _left_with_its_engine(member, ended, memory) for member, ended in exits
    )
    script_goes_on = not memory.launch.serves_http and all(
        ended.status in _CLEAN and memory.life and member.pid != memory.life.pid for member, ended in exits
    )
    if not (serves_on or script_goes_on):
        return memory
    members = {member.pid: member for member in memory.living()}
    kept = {member.engine_key for member in members.values()}
    engines = {key: engine for key, engine in memory.engines.items() if key in kept}
    startup = memory.startup if serves_on else Startup()
    return replace(
        memory,
        members=members,
        engines=engines,
        startup=startup,
        stop_at=None,
        story=replace(memory.story, stop_requested=False, ready=serves_on, stage=None),
    )


def _is_fatal(member: Member, ended: Exit, memory: Memory) -> bool:
    is_launcher_killed = ended.status == _KILLED and memory.life is not None and member.pid == memory.life.pid
    # The orphans of a killed launcher log a shutdown of their own.
    if memory.stop_at is not None and memory.stop_at <= ended.at + (0 if is_launcher_killed else _LOG_DELAY_SECONDS):
        return False
    if ended.status is None or ended.status in _CLEAN:
        still_answers = memory.frontend.answered_at - ended.at >= _CARRIED_ON_SECONDS
        peers = [
            each for each in memory.living(Role.WORKER) if member.role is Role.WORKER and each.engine == member.engine
        ]
        is_left_behind = bool(peers) and memory.table_at - ended.at >= _SLOWEST_SHUTDOWN
        return (
            (still_answers or is_left_behind)
            and memory.stop_at is None
            and not _left_with_its_engine(member, ended, memory)
        )
    if ended.status == _KILLED and _is_teardown(member, ended, memory):
        return False
    first = memory.exits()[0][1]
    # vLLM kills the workers that are slow to follow its shutdown.
    is_late = first.status in _CLEAN and first.at < ended.at - _TOGETHER_SECONDS
    closed_since = memory.frontend.closed_since if memory.frontend.answered_at else None
    return not (ended.status == _KILLED and (is_late or (closed_since is not None and closed_since < ended.at)))


def _is_teardown(member: Member, ended: Exit, memory: Memory) -> bool:
    """vLLM's launcher ends an engine with SIGKILL to its whole tree, in a clean shutdown as after a fault."""
    if member.role not in (Role.ENGINE, Role.WORKER) or _launcher_status(memory) == _KILLED:
        return False
    family = [each for each in memory.members.values() if each.engine == member.engine and each is not member]
    together = {
        each.role
        for each in family
        if each.exit
        and each.exit.status in (_KILLED, -signal.SIGTERM)
        and abs(each.exit.at - ended.at) <= _TOGETHER_SECONDS
    }
    if member.role is Role.WORKER:
        return Role.ENGINE in together
    if any(each.role is Role.WORKER for each in family):
        return Role.WORKER in together
    # A lone engine's kill looks the same either way, until the log or a port that stays open tells.
    has_port = memory.frontend.answered_at > 0
    return has_port and memory.failed_at is None and memory.frontend.answered_at - ended.at < _LOG_DELAY_SECONDS


def _launcher_status(memory: Memory) -> int | None:
    launcher = memory.members.get(memory.life.pid) if memory.life else None
    return launcher.exit.status if launcher and launcher.exit else None


def _left_with_its_engine(member: Member, ended: Exit, memory: Memory) -> bool:
    remaining = {each.engine for each in memory.living(Role.ENGINE)}
    is_in_order = ended.status is None or ended.status in _CLEAN
    return is_in_order and member.role is not Role.API and bool(remaining) and member.engine not in remaining


def _was_logged_first(logged: Case, ended: Exit) -> bool:
    if logged.finding.kind is Kind.NATIVE_CRASH and ended.status in _NATIVE:  # its own last words
        return False
    if ended.status in _CLEAN:  # it left in answer to the failure
        return logged.began_at <= ended.at + _LOG_DELAY_SECONDS
    # A rank that has lost a peer may abort, but never kills itself.
    is_victim = logged.is_consequence and ended.status != _KILLED
    return logged.began_at <= ended.at - (0 if is_victim else _LOG_DELAY_SECONDS)


def _went_first(fatal: list[tuple[Member, Exit]], first: Exit, memory: Memory) -> bool:
    (_, ended), *later = fatal
    if first.at < ended.at - _TOGETHER_SECONDS:
        return False
    if any(other.at - ended.at <= _TOGETHER_SECONDS and other.status == ended.status for _, other in later):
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
    return f"was killed by {'SIGKILL' if status == _KILLED else _NATIVE.get(status, f'signal {-status}')}"
