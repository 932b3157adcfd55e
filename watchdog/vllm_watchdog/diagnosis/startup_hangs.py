"""A start-up that has stopped getting anywhere."""

from collections.abc import Sequence

from vllm_collectors.observations import Blocker, Role
from vllm_watchdog.diagnosis.blame import blame
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.inputs import View
from vllm_watchdog.diagnosis.memory import FRESH_SECONDS, Basis, Case, Memory
from vllm_watchdog.diagnosis.views import all_views, capitalised, dated_peer_reports, local_views, name
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Activity, Confidence, Evidence, Finding, Kind, Phase, State

_KIND_OF_STAGE = {"weights": Kind.WEIGHT_LOAD_HANG, "compile": Kind.COMPILE_HANG}
_DOING = {Kind.WEIGHT_LOAD_HANG: "Loading the weights", Kind.COMPILE_HANG: "Compiling", Kind.INIT_HANG: "Start-up"}
_OWN_WORK = (Activity.LOADING, Activity.COMPILING, Activity.WAITING_FOR_LOCK)


def advanced_at(memory: Memory) -> float:
    peers = (at - report.quiet_for for report, at in dated_peer_reports(memory) if report.state is not State.ABSENT)
    return max([memory.startup.advanced_at, *peers])


def find_startup_hang(memory: Memory) -> Case | None:
    startup = memory.startup
    if startup.is_ready or not startup.was_seen or memory.now - memory.table_at > FRESH_SECONDS or not memory.living():
        return None
    since = advanced_at(memory)
    if memory.waited(since) < memory.limits.startup_stall_after or waits_for_another_node(memory):
        return None
    seconds = memory.now - since
    views = all_views(memory)
    kind = _kind(views, memory.story.stage)
    launch = memory.launch
    found = blame(views, launch.ranks_per_engine * launch.data_parallel, seconds)
    blockers = _blockers(memory, views, found.culprit.pid if found.culprit else None)
    stuck = f"{_DOING[kind]} is stuck. {blockers[0].text}." if blockers else f"{_DOING[kind]} is stuck."
    milestone = memory.story.last_milestone
    finding = Finding(
        kind=kind,
        phase=Phase.STARTUP,
        confidence=Confidence.LIKELY if found.summary else Confidence.POSSIBLE,
        summary=f"{stuck} {found.summary or f'Nothing has advanced for {seconds:.0f} s.'}",
        culprit=found.culprit,
        evidence=(*blockers, *(found.evidence or _launcher(views)), *([milestone] if milestone else [])),
        advice=advice_for(kind),
        cause=found.cause,
    )
    return Case(finding=finding, basis=Basis.STARTUP, began_at=since)


def waits_for_another_node(memory: Memory) -> bool:
    """Unless every rank is in sight, one that is late or still loading may be what this node waits for."""
    launch = memory.launch
    engines = sum(view.role is Role.ENGINE for view in all_views(memory))
    is_spread = launch.nodes > 1 or launch.uses_ray or bool(memory.peers) or 0 < engines < launch.data_parallel
    if not is_spread or any(view.activity in _OWN_WORK for view in local_views(memory)):
        return False
    present = sum(view.runs_model and view.activity is not Activity.DEAD for view in all_views(memory))
    return present < launch.ranks_per_engine * launch.data_parallel


def _kind(views: Sequence[View], stage: str | None) -> Kind:
    activities = {view.activity for view in views}
    if Activity.COMPILING in activities:
        return Kind.COMPILE_HANG
    if any(view.in_weight_load for view in views):
        return Kind.WEIGHT_LOAD_HANG
    has_stacks = activities != {Activity.UNKNOWN}
    return Kind.INIT_HANG if has_stacks else _KIND_OF_STAGE.get(stage or "", Kind.INIT_HANG)


def _blockers(memory: Memory, views: Sequence[View], culprit: int | None) -> list[Evidence]:
    activity = {view.pid: view.activity for view in views}

    def is_relevant(blocker: Blocker) -> bool:
        doing = activity.get(blocker.pid, Activity.UNKNOWN)
        if blocker.how == "locked":
            return doing is Activity.WAITING_FOR_LOCK
        return blocker.how == "opening" or doing in (Activity.LOADING, Activity.UNKNOWN)

    relevant = sorted(
        filter(is_relevant, memory.blockers), key=lambda each: (each.pid != culprit, each.how == "reading")
    )
    return list(dict.fromkeys(Evidence("file", _text(blocker), file=blocker.path) for blocker in relevant))[:4]


def _text(blocker: Blocker) -> str:
    if blocker.how == "locked":
        return f"Process {blocker.holder} holds the lock {blocker.path}"
    return f"The file {blocker.path} {'does not open' if blocker.how == 'opening' else 'is open for reading'}"


def _launcher(views: Sequence[View]) -> list[Evidence]:
    return [
        Evidence("stack", f"{capitalised(name(view))} is in {describe(view.frame)}") for view in views if view.frame
    ][:2]
