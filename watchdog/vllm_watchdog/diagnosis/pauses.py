"""A process in state T. It needs no timeout, and no pending work: the next request would hang."""

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.memory import Basis, Case, Memory
from vllm_watchdog.diagnosis.views import capitalised, culprit_of, names, view
from vllm_watchdog.verdict import Confidence, Evidence, Finding, Kind, Phase

_STOPPED_SECONDS = 1.9  # three tables in a row


def find_pause(memory: Memory) -> Case | None:
    stopped = [member for member in memory.living(Role.API, Role.ENGINE, Role.WORKER) if member.stopped_since]
    since = min((member.stopped_since for member in stopped if member.stopped_since), default=None)
    if since is None or memory.waited(since, memory.table_at) < _STOPPED_SECONDS:
        return None
    views = [view(member, memory) for member in stopped]
    kind = Kind.FRONTEND_STALL if all(each.role is Role.API for each in views) else Kind.ENGINE_STALL
    pids = " ".join(str(each.pid) for each in views[:16])
    finding = Finding(
        kind=kind if memory.startup.is_ready else Kind.INIT_HANG,
        phase=Phase.SERVING if memory.startup.is_ready else Phase.STARTUP,
        confidence=Confidence.CERTAIN,
        summary=f"{capitalised(names(views))} {'has' if len(views) == 1 else 'have'} been stopped by a signal "
        f"for {memory.now - since:.0f} s.",
        culprit=culprit_of(views[0]) if len(views) == 1 else None,
        evidence=tuple(
            Evidence(
                "process", f"Process {each.pid} is in state T" + (f", in {describe(each.frame)}" if each.frame else "")
            )
            for each in views[:8]
        ),
        advice=(
            f"Resume it with `kill -CONT {pids}`.",
            "Find what stopped it: a debugger, a profiler, a checkpoint tool or a terminal's job control.",
        ),
        cause="stopped",
    )
    return Case(finding=finding, basis=Basis.PAUSE, began_at=since)
