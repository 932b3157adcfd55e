"""The API server: whether it answers, and whether its event loop is blocked."""

from dataclasses import replace
from http import HTTPStatus

from vllm_collectors.observations import Answer, Probe, Role
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.memory import Basis, Case, Frontend, Memory
from vllm_watchdog.diagnosis.views import culprit_of, view
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Activity, Confidence, Evidence, Finding, Kind, Phase


def absorb_answer(frontend: Frontend, probe: Probe) -> Frontend:
    if probe.answer is Answer.OK:
        status = probe.health_status
        is_unhealthy = frontend.is_unhealthy if status is None else status == HTTPStatus.SERVICE_UNAVAILABLE
        return Frontend(answered_at=probe.at, is_unhealthy=is_unhealthy)
    if probe.answer is Answer.TIMEOUT:
        return replace(frontend, silent_since=frontend.silent_since or probe.asked_at, timed_out_at=probe.at)
    closed_since = frontend.closed_since or probe.at if probe.answer is Answer.CLOSED else None
    return replace(frontend, silent_since=None, closed_since=closed_since)


def find_frontend_stall(memory: Memory) -> Case | None:
    frontend = memory.frontend
    if frontend.silent_since is None or not memory.startup.is_ready:
        return None
    if frontend.timed_out_at - max(frontend.silent_since, memory.watching_since) < memory.limits.stall_after:
        return None
    servers = [view(member, memory) for member in memory.living(Role.API)]
    blocked = [each for each in servers if each.is_steady and each.activity is not Activity.IDLE and each.frame]
    # A loop that is seen idle says that the fault is in the network or the URL.
    has_stacks = any(member.reading(memory.now) for member in memory.living(Role.API))
    if not blocked and (has_stacks or not frontend.answered_at):
        return None
    seconds = memory.now - frontend.silent_since
    frame = blocked[0].frame if blocked else None
    suspects = blocked or servers
    finding = Finding(
        kind=Kind.FRONTEND_STALL,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY if frame else Confidence.POSSIBLE,
        summary=f"The API server has not answered for {seconds:.0f} s"
        + (f"; its event loop is in {frame.name}." if frame else "."),
        culprit=culprit_of(suspects[0]) if len(suspects) == 1 else None,
        evidence=(
            *([Evidence("stack", f"The API server's main thread is in {describe(frame)}")] if frame else []),
            Evidence("http", f"Every request for /metrics has timed out for {seconds:.0f} s"),
        ),
        advice=advice_for(Kind.FRONTEND_STALL),
        cause=frame.name if frame else "",
    )
    return Case(finding=finding, basis=Basis.FRONTEND, began_at=frontend.silent_since)


def find_dead_engine(memory: Memory) -> Case | None:
    """With no process in sight, vLLM's own word is all there is."""
    if memory.life is not None or not memory.frontend.is_unhealthy:
        return None
    finding = Finding(
        kind=Kind.WORKER_DIED,
        phase=Phase.SERVING,
        confidence=Confidence.POSSIBLE,
        summary="vLLM's /health says that its engine is dead.",
        evidence=(Evidence("http", "GET /health answered 503"),),
        advice=advice_for(Kind.WORKER_DIED),
        cause="health",
    )
    return Case(finding=finding, basis=Basis.FRONTEND, began_at=memory.frontend.answered_at, is_consequence=True)
