"""A start-up that has stopped getting anywhere."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_collectors.observations import Blocker
from vllm_watchdog.diagnosis.blame.scene import scene_of
from vllm_watchdog.diagnosis.blame.witnesses import find_blame
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.rules.rule import Rule, last_seen_faulty
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.failures import explained_by_earlier_lines
from vllm_watchdog.diagnosis.tracking.startup import advanced_at, waits_for_another_node
from vllm_watchdog.diagnosis.tracking.views import all_views, subject
from vllm_watchdog.knowledge.names import Stage, hang_kind
from vllm_watchdog.verdict import Activity, Confidence, Evidence, Finding, Kind, Phase

_DOING = {Kind.WEIGHT_LOAD_HANG: "Loading the weights", Kind.COMPILE_HANG: "Compiling", Kind.INIT_HANG: "Start-up"}


class StartupHang(Rule):
    name = "startup_hang"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        is_starting = state.startup.was_seen and not state.startup.is_ready
        is_in_sight = not state.is_table_overdue and bool(state.living())
        if not (is_starting and is_in_sight):
            return None
        since = advanced_at(state)
        if state.clock.since(since) < state.limits.startup_stall_after or waits_for_another_node(state):
            return None
        finding = _finding(state, state.lasted(since))
        return Case(finding=explained_by_earlier_lines(finding, state), rule=self.name, began_at=since)

    def is_over(self, case: Case, state: FoldState) -> bool:
        return state.startup.is_ready or advanced_at(state) > last_seen_faulty(state)

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return True


def _finding(state: FoldState, seconds: float) -> Finding:
    views = all_views(state)
    kind = kind_of_startup_hang(views, state.story.stage)
    silence = f"Nothing has advanced for {seconds:.0f} s."
    finding = Finding(kind=kind, phase=Phase.STARTUP, confidence=Confidence.POSSIBLE, summary=silence)
    finding = find_blame(finding, scene_of(state, views, state.topology.ranks), seconds)
    blockers = _blockers(state, views, finding.culprit.pid if finding.culprit else None)
    # One stalled read can hold up everything else on its mount, so the first of each sort is told.
    told = dict.fromkeys(next(each for each, its in blockers if its == how) for _, how in blockers)
    stuck = " ".join((f"{_DOING[kind]} is stuck.", *(f"{each.text}." for each in told)))
    milestones = [state.story.last_milestone] if state.story.last_milestone else []
    frames = [Evidence("stack", f"{subject(view)} is in {describe(view.frame)}") for view in views if view.frame]
    evidence = (*(each for each, _ in blockers[:4]), *(finding.evidence or frames[:2]), *milestones)
    return replace(finding, summary=f"{stuck} {finding.summary}", evidence=evidence)


def kind_of_startup_hang(views: Sequence[ProcessView], stage: Stage | None) -> Kind:
    activities = {view.activity for view in views}
    if Activity.COMPILING in activities:
        return Kind.COMPILE_HANG
    if any(view.in_weight_load for view in views):
        return Kind.WEIGHT_LOAD_HANG
    has_stacks = activities != {Activity.UNKNOWN}
    return Kind.INIT_HANG if has_stacks else hang_kind(stage)


def _blockers(state: FoldState, views: Sequence[ProcessView], culprit: int | None) -> list[tuple[Evidence, str]]:
    """The files and locks that hold start-up up, the culprit's first, each with how it blocks."""
    activity = {view.pid: view.activity for view in views}

    def is_relevant(blocker: Blocker) -> bool:
        doing = activity.get(blocker.pid, Activity.UNKNOWN)
        if blocker.how == "locked":
            return doing is Activity.WAITING_FOR_LOCK
        return blocker.how == "opening" or doing in (Activity.LOADING, Activity.UNKNOWN)

    relevant = list(filter(is_relevant, state.blockers))
    relevant.sort(key=lambda each: (each.pid != culprit, each.how == "reading"))
    return list(dict.fromkeys((Evidence("file", _text(each), file=each.path), each.how) for each in relevant))


def _text(blocker: Blocker) -> str:
    if blocker.how == "locked":
        return f"Process {blocker.holder} holds the lock {blocker.path}"
    return f"The file {blocker.path} {'does not open' if blocker.how == 'opening' else 'is open for reading'}"
