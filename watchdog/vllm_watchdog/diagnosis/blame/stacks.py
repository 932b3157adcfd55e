"""The witnesses that compare stacks."""

from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.reasons import Statement, abstains, accuses, clears
from vllm_watchdog.diagnosis.tracking.views import culprit_of, name, names
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import BUSY_ACTIVITIES, Activity

_HELD_UP = (Activity.WAITING_FOR_PEERS, Activity.WAITING_FOR_LOCK)


def engine_stack(scene: Scene) -> Statement:
    """Names an engine that is busy by itself, while its ranks have nothing to do."""
    steady = [engine for engine in scene.engines if engine.is_steady]
    busy = [engine for engine in steady if engine.activity in BUSY_ACTIVITIES]
    waiting = tuple(engine for engine in steady if engine.activity is Activity.WAITING_FOR_WORKERS)
    if not busy and waiting:
        return clears(map(culprit_of, waiting), "The engine waits for its workers.")
    if len(busy) != 1:
        return abstains("Several engines are busy." if busy else "No engine process is busy by itself.")
    if scene.blind_spot:
        return abstains(f"The engine is busy, but may be waiting for a rank. {scene.blind_spot}.")
    all_wait = all(rank.is_steady and rank.activity not in BUSY_ACTIVITIES for rank in scene.ranks)
    own_are_idle = all(rank.activity is Activity.IDLE for rank in scene.ranks if rank.engine == busy[0].engine)
    if not (all_wait and own_are_idle):
        return abstains("The engine is busy, but not all of its ranks are idle.")
    if any(rank.is_device_busy for rank in scene.ranks if rank.engine == busy[0].engine):
        return abstains("The engine is busy, but may be waiting for its ranks, whose GPUs still have work.")
    return accuses(culprit_of(busy[0]), "The engine stays busy while all of its ranks are idle.")


def collective_waits(scene: Scene) -> Statement:
    waiting = tuple(rank for rank in scene.ranks if rank.activity is Activity.WAITING_FOR_PEERS)
    if not waiting:
        return abstains("No rank is seen to wait in a collective.")
    return clears(map(culprit_of, waiting), f"In a collective, waiting for another: {names(waiting)}.")


def rank_stacks(scene: Scene) -> Statement:
    """Names the one rank that the others wait for."""
    if scene.doubt:
        return abstains(scene.doubt)
    if scene.lone_rank and scene.lone_rank.activity in (*BUSY_ACTIVITIES, Activity.WAITING_FOR_DEVICE):
        return accuses(culprit_of(scene.lone_rank), "It is the only rank, and it stays inside its work.")
    if scene.is_on_accelerators:
        return abstains(
            "No rank's own host or GPU is shown to be at fault, and on GPUs the odd stack is often a victim's."
        )
    busy = [rank for rank in scene.ranks if rank.activity in BUSY_ACTIVITIES]
    if len(busy) != 1:
        return abstains(f"More than one rank is busy: {names(busy)}." if busy else "Every rank waits or is idle.")
    if not _is_awaited(busy[0], scene):
        return abstains(
            f"{capitalised(name(busy[0]))} is busy, but may be waiting for a rank that failed and looks idle."
        )
    return accuses(culprit_of(busy[0]), "It is the only rank that stays busy, and all the others wait.")


def _is_awaited(busy: ProcessView, scene: Scene) -> bool:
    """A rank that waits for its device can look busy, so an idle peer leaves doubt unless another visibly waits."""
    others = {rank.activity for rank in scene.ranks if rank is not busy}
    is_own_work = busy.activity is not Activity.WORKING
    return is_own_work or Activity.IDLE not in others or not others.isdisjoint(_HELD_UP)
