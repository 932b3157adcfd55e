"""Puts into words where each process of a hang stands."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.tracking.views import name, names
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import WAITING_ACTIVITIES, Activity, Evidence

_MAX_GROUPS = 6


@dataclass(frozen=True, slots=True)
class Account:
    summary: str
    evidence: tuple[Evidence, ...]
    cause: str


def account_of(scene: Scene, culprit: ProcessView | None, seconds: float) -> Account | None:
    """None when no stack was read."""
    sampled = [each for each in (*scene.ranks, *scene.engines) if each.frame and each.activity is not Activity.UNKNOWN]
    others = _alike([process for process in sampled if process is not culprit])
    evidence = tuple(_evidence(alike) for alike in ([[culprit]] if culprit else []) + others)[:_MAX_GROUPS]
    ranks_alike = [alike for alike in others if alike[0].runs_model][:3]
    if culprit and culprit.frame:
        waiting = "".join(f"; {_clause(alike, for_it=True)}" for alike in ranks_alike)
        summary = f"{capitalised(name(culprit))} has been in {culprit.frame.name} for {seconds:.0f} s{waiting}."
        return Account(summary, evidence, culprit.frame.name)
    if not others:
        return None
    doing = "; ".join(_clause(alike, for_it=False) for alike in ranks_alike or others[:1])
    why = scene.blind_spot or "No rank stands out"
    summary = f"Nothing has advanced for {seconds:.0f} s: {doing}. {why}, so none is named."
    return Account(summary, evidence, ",".join(sorted({alike[0].activity for alike in others})))


def _alike(processes: Sequence[ProcessView]) -> list[list[ProcessView]]:
    groups: dict[object, list[ProcessView]] = {}
    for process in processes:
        function = process.frame.name if process.frame and process.activity is not Activity.IDLE else None
        groups.setdefault((process.runs_model, process.activity, function), []).append(process)
    return sorted(groups.values(), key=lambda alike: (not alike[0].runs_model, len(alike)))


def _clause(alike: Sequence[ProcessView], *, for_it: bool) -> str:
    first, is_one = alike[0], len(alike) == 1
    if first.activity is Activity.IDLE or first.frame is None:
        return f"{names(alike)} {'is' if is_one else 'are'} {first.activity}"
    if first.activity in WAITING_ACTIVITIES:
        whom = " for it" if for_it and first.activity is Activity.WAITING_FOR_PEERS else ""
        return f"{names(alike)} {'waits' if is_one else 'wait'}{whom} in {first.frame.name}"
    return f"{names(alike)} {'is' if is_one else 'are'} in {first.frame.name}"


def _evidence(alike: Sequence[ProcessView]) -> Evidence:
    first = alike[0]
    where = f" in {describe(first.frame)}" if first.frame else ""
    return Evidence("stack", f"{capitalised(names(alike))}: {first.activity.replace('_', ' ')}{where}")
