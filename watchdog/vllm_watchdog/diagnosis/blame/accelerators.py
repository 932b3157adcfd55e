"""The witnesses for ranks on accelerators.

Here a "host" is a rank's CPU side, as in CUDA. It only queues work for its GPU, so where it stands proves little.
"""

from vllm_collectors.topology import Axis
from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.reasons import Statement, abstains, accuses, clears
from vllm_watchdog.diagnosis.tracking.views import culprit_of, name, names
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import BUSY_ACTIVITIES, Activity, Side

_ON_CPU = "The ranks run on CPUs."


def host_work(scene: Scene) -> Statement:
    """Names the one rank that is held up by something that no device can cause."""
    if not scene.is_on_accelerators or scene.doubt:
        return abstains(scene.doubt or _ON_CPU)
    held = [rank for rank in scene.ranks if rank.host_work]
    if len(held) != 1:
        return abstains(
            f"More than one host is held up: {names(held)}."
            if held
            else "No host is seen in a file, socket, lock or compile."
        )
    if held[0].is_device_busy:
        return abstains(f"{capitalised(name(held[0]))} is held up by {held[0].host_work}, but its GPU still has work.")
    return accuses(culprit_of(held[0]), f"Its host alone is held up by {held[0].host_work}, which no device can cause.")


def idle_device(scene: Scene) -> Statement:
    """Names the one rank that is inside its work and gives its GPU none, while the others wait."""
    if not scene.is_on_accelerators or scene.doubt:
        return abstains(scene.doubt or _ON_CPU)
    if all(rank.is_device_busy is None for rank in scene.ranks):
        return abstains("No GPU's readings are known.")
    uncleared = [rank for rank in scene.ranks if not is_host_cleared(rank)]
    if len(uncleared) != 1 or uncleared[0].is_device_busy is not False or uncleared[0].activity not in BUSY_ACTIVITIES:
        return abstains("No rank is alone in being at work with an idle GPU.")
    suspect = uncleared[0]
    if suspect.may_wait_for_peers and not suspect.host_work:
        return abstains(
            f"{capitalised(name(suspect))} has an idle GPU, but may be waiting on its host for another rank."
        )
    if _may_wait_for_another_stage(suspect, scene):
        return abstains(f"{capitalised(name(suspect))} has an idle GPU, but may be waiting for another pipeline stage.")
    if any(rank.is_device_busy for rank in scene.ranks):
        return accuses(
            culprit_of(suspect), "Its GPU is idle while its peers' GPUs spin, so its host has stopped sending work."
        )
    if not any(rank.activity is Activity.WAITING_FOR_PEERS for rank in scene.ranks):
        return abstains(f"{capitalised(name(suspect))} has an idle GPU, but no other rank is seen to wait for it.")
    return accuses(
        culprit_of(suspect), "Its GPU is idle, so it does not wait for it, and its peers wait in a collective."
    )


def cleared_hosts(scene: Scene) -> Statement:
    """Clears the hosts that only wait, but not their GPUs. A lone rank is at fault whichever of the two is stuck."""
    if not scene.is_on_accelerators or scene.lone_rank:
        return abstains("There is only one rank." if scene.is_on_accelerators else _ON_CPU)
    cleared = tuple(filter(is_host_cleared, scene.ranks))
    if not cleared:
        return abstains("No host is seen to wait.")
    return clears(map(culprit_of, cleared), f"These hosts wait, or their GPUs still have work: {names(cleared)}.")


def is_host_cleared(rank: ProcessView) -> bool:
    if rank.is_device_busy:
        return True
    # A wait for a GPU that has nothing to do is no innocent wait.
    waits_for_its_device = rank.activity is Activity.WAITING_FOR_DEVICE and rank.is_device_busy is None
    return rank.is_steady and (waits_for_its_device or rank.activity in (Activity.IDLE, Activity.WAITING_FOR_PEERS))


def side_of(scene: Scene) -> Side | None:
    """Whether the ranks' hosts or their devices hold things up, as far as the evidence shows."""
    if not scene.is_on_accelerators:
        return None
    uncleared = [rank for rank in scene.ranks if not is_host_cleared(rank)]
    if any(_is_held_by_its_host(rank, scene) for rank in uncleared):
        return Side.HOST
    if not uncleared:
        has_device_wait = any(
            rank.is_device_busy or rank.activity is Activity.WAITING_FOR_DEVICE for rank in scene.ranks
        )
        if has_device_wait:
            return Side.LIKELY_DEVICE if scene.blind_spot else Side.DEVICE
    # Where a launch queue is full, each host spins at whichever launch came next, in a collective or not.
    at_work = [rank for rank in scene.ranks if rank.activity in (Activity.WORKING, Activity.WAITING_FOR_PEERS)]
    spinning = [rank for rank in at_work if rank.is_steady and not rank.is_asleep and rank.is_device_busy is None]
    return Side.LIKELY_DEVICE if spinning and all(rank in spinning for rank in uncleared) else None


def _is_held_by_its_host(rank: ProcessView, scene: Scene) -> bool:
    may_wait = rank.may_wait_for_peers or _may_wait_for_another_stage(rank, scene)
    starves_its_device = rank.is_device_busy is False and not may_wait
    return rank.is_steady and rank.activity in BUSY_ACTIVITIES and (bool(rank.host_work) or starves_its_device)


def _may_wait_for_another_stage(rank: ProcessView, scene: Scene) -> bool:
    """Not if a GPU of its own stage has work, or every GPU of the others is known to have none."""
    if any(other.is_device_busy and _share_a_stage(rank, other, scene) for other in scene.ranks):
        return False
    return any(other.is_device_busy is not False and not _share_a_stage(rank, other, scene) for other in scene.ranks)


def _share_a_stage(one: ProcessView, other: ProcessView, scene: Scene) -> bool:
    stages, ranks = scene.topology.size(Axis.PIPELINE), scene.topology.ranks_per_engine
    if stages == 1:
        return True
    if stages is None or ranks is None or one.rank is None or other.rank is None:
        return False
    return one.rank % ranks * stages // ranks == other.rank % ranks * stages // ranks
