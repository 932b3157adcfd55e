"""Puts into words where each process of a hang stands."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_watchdog.diagnosis.blame.scene import Scene, is_host_cleared
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.tracking.views import names, subject
from vllm_watchdog.verdict import WAITING_ACTIVITIES, Activity, Confidence, Evidence, Finding, Side

_MAX_GROUPS = 6
_ON_ITS_SIDE = {Side.HOST: ", held up on its host", Side.DEVICE: ", waiting for its device"}


def described(hang: Finding, scene: Scene, culprit: ProcessView | None, seconds: float | None) -> Finding:
    """The hang with the summary, evidence and cause that the stacks give. It stays as it is when none was read."""
    sampled = [each for each in scene.processes if each.frame and each.activity is not Activity.UNKNOWN]
    others = _alike([process for process in sampled if process is not culprit])
    evidence = tuple(_evidence(alike) for alike in ([[culprit]] if culprit else []) + others)[:_MAX_GROUPS]
    evidence += _device_evidence(scene)
    ranks_alike = [alike for alike in others if alike[0].runs_model][:3]
    if culprit and culprit.frame:
        waiting = "".join(f"; {_clause(alike, for_it=True)}" for alike in ranks_alike)
        cause = culprit.frame.name
        where = f"is in {cause}" if seconds is None else f"has been in {cause} for {seconds:.0f} s"
        why = _ON_ITS_SIDE.get(hang.side, "") if hang.side and culprit.runs_model else ""
        summary = f"{subject(culprit)} {where}{why}{waiting}."
    elif others:
        doing = "; ".join(_clause(alike, for_it=False) for alike in ranks_alike or others[:1])
        summary = f"{nothing_advances(seconds)}: {doing}. {_why_none_is_named(scene, hang.side)}"
        cause = ",".join(sorted({alike[0].activity for alike in others}))
    else:
        return hang
    return replace(hang, confidence=Confidence.LIKELY, summary=summary, evidence=evidence, cause=cause)


def nothing_advances(seconds: float | None) -> str:
    return "Work is under way" if seconds is None else f"Nothing has advanced for {seconds:.0f} s"


def _why_none_is_named(scene: Scene, side: Side | None) -> str:
    if side not in (Side.DEVICE, Side.LIKELY_DEVICE):
        plain = "No rank is shown to be at fault" if scene.is_on_accelerators else "No rank stands out"
        return f"{scene.blind_spot or plain}, so none is named."
    cleared = [rank for rank in scene.ranks if is_host_cleared(rank)]
    hosts = f"; the host is cleared for {names(cleared)}" if cleared else ""
    unseen = f" {scene.blind_spot}." if scene.blind_spot else ""
    if side is Side.DEVICE:
        return f"The wait is on the devices{hosts}. No rank is named: an Xid or a core dump would show whose."
    settles = "GPU readings or native stacks would settle that, and an Xid or a core dump would show whose"
    return f"The wait is probably on the devices{hosts}.{unseen} No rank is named: {settles}."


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
    return Evidence("stack", f"{subject(*alike)}: {first.activity.replace('_', ' ')}{where}")


def _device_evidence(scene: Scene) -> tuple[Evidence, ...]:
    idle, busy = ([rank for rank in scene.ranks if rank.is_device_busy is is_busy] for is_busy in (False, True))
    parts = [f"{word} for {names(ranks)}" for word, ranks in (("idle", idle), ("busy", busy)) if ranks]
    return (Evidence("device", f"The GPU is {', and '.join(parts)}"),) if parts else ()
