"""Finds the process that the others wait for. A wrong name is worse than none."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.frames import describe
from vllm_watchdog.diagnosis.inputs import View
from vllm_watchdog.diagnosis.views import capitalised, culprit_of, name, names
from vllm_watchdog.verdict import Activity, Culprit, Evidence

_BUSY = (Activity.WORKING, Activity.LOADING, Activity.COMPILING)
_HELD_UP = (Activity.WAITING_FOR_PEERS, Activity.WAITING_FOR_LOCK)
_MAX_GROUPS = 6


@dataclass(frozen=True, slots=True)
class Blame:
    culprit: Culprit | None
    summary: str | None  # None when no stack was read
    evidence: tuple[Evidence, ...]
    cause: str


def blame(group: Sequence[View], expected_ranks: int | None, seconds: float) -> Blame:
    """The group is the engines that do not advance, and their ranks."""
    ranks = [process for process in group if process.runs_model]
    drivers = [process for process in group if process.role is Role.ENGINE and not process.runs_model]
    unseen = 1 if expected_ranks is None else max(0, expected_ranks - len(ranks))
    culprit = _stuck_driver(drivers, ranks) or (None if unseen else _odd_rank(ranks))
    sampled = [process for process in [*ranks, *drivers] if process.frame and process.activity is not Activity.UNKNOWN]
    others = _alike([process for process in sampled if process is not culprit])
    evidence = tuple(_evidence(alike) for alike in ([[culprit]] if culprit else []) + others)[:_MAX_GROUPS]
    ranks_alike = [alike for alike in others if alike[0].runs_model][:3]
    if culprit and culprit.frame:
        waiting = "".join(f"; {_clause(alike, for_it=True)}" for alike in ranks_alike)
        summary = f"{capitalised(name(culprit))} has been in {culprit.frame.name} for {seconds:.0f} s{waiting}."
        return Blame(culprit_of(culprit), summary, evidence, culprit.frame.name)
    if not others:
        return Blame(None, None, (), "")
    doing = "; ".join(_clause(alike, for_it=False) for alike in ranks_alike or others[:1])
    why = f"{unseen} of {expected_ranks} ranks cannot be seen from here" if unseen else "No rank stands out"
    if expected_ranks is None:
        why = "How many ranks there are is not known"
    summary = f"Nothing has advanced for {seconds:.0f} s: {doing}. {why}, so none is named."
    return Blame(None, summary, evidence, ",".join(sorted({alike[0].activity for alike in others})))


def _stuck_driver(drivers: Sequence[View], ranks: Sequence[View]) -> View | None:
    stuck = [driver for driver in drivers if driver.is_steady and driver.activity in _BUSY]
    if len(stuck) != 1:
        return None
    own = [rank for rank in ranks if rank.engine == stuck[0].engine]
    others_wait = all(rank.is_steady and rank.activity not in _BUSY for rank in ranks)
    return stuck[0] if others_wait and all(rank.activity is Activity.IDLE for rank in own) else None


def _odd_rank(ranks: Sequence[View]) -> View | None:
    if not ranks or not all(rank.is_steady for rank in ranks):
        return None
    if len(ranks) == 1:
        return ranks[0] if ranks[0].activity in (*_BUSY, Activity.WAITING_FOR_DEVICE) else None
    busy = [rank for rank in ranks if rank.activity in _BUSY]
    if len(busy) != 1:
        return None
    rest = {rank.activity for rank in ranks if rank is not busy[0]}
    # On a GPU a rank that waits can look busy, blocked in a line that synchronises. So a rank that is idle, and may
    # have failed, keeps the benefit of the doubt unless someone visibly waits in a collective.
    is_awaited = not rest.isdisjoint(_HELD_UP) or Activity.IDLE not in rest or busy[0].activity is not Activity.WORKING
    return busy[0] if is_awaited else None


def _alike(processes: Sequence[View]) -> list[list[View]]:
    groups: dict[object, list[View]] = {}
    for process in processes:
        function = process.frame.name if process.frame and process.activity is not Activity.IDLE else None
        groups.setdefault((process.runs_model, process.activity, function), []).append(process)
    return sorted(groups.values(), key=lambda alike: (not alike[0].runs_model, len(alike)))


def _clause(alike: Sequence[View], *, for_it: bool) -> str:
    first, is_one = alike[0], len(alike) == 1
    if first.activity is Activity.IDLE or first.frame is None:
        return f"{names(alike)} {'is' if is_one else 'are'} {first.activity}"
    if first.activity.startswith("waiting"):
        whom = " for it" if for_it and first.activity is Activity.WAITING_FOR_PEERS else ""
        return f"{names(alike)} {'waits' if is_one else 'wait'}{whom} in {first.frame.name}"
    return f"{names(alike)} {'is' if is_one else 'are'} in {first.frame.name}"


def _evidence(alike: Sequence[View]) -> Evidence:
    first = alike[0]
    where = f" in {describe(first.frame)}" if first.frame else ""
    return Evidence("stack", f"{capitalised(names(alike))}: {first.activity.replace('_', ' ')}{where}")
