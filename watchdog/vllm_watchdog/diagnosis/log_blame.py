"""Which rank a log proves to be at fault. A wrong name is worse than none."""

from collections import Counter

from vllm_watchdog.diagnosis.log_ranks import RankMap
from vllm_watchdog.diagnosis.log_story import LogStory
from vllm_watchdog.knowledge.line_roles import LineRole
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.verdict import HANG_KINDS, Culprit, Kind

DEVICE_KINDS = frozenset({Kind.HARDWARE_FAULT, Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.DEVICE_ERROR})
# Whoever reports these was waiting for someone else.
WAITING_KINDS = HANG_KINDS | {Kind.COLLECTIVE_TIMEOUT, Kind.COLLECTIVE_ERROR}
# These usually strike every rank, so the first to report is only the quickest.
_SHARED_KINDS = frozenset({Kind.CONFIG_ERROR, Kind.NETWORK_CONFIG, Kind.SHM_EXHAUSTED, Kind.WEIGHT_LOAD_ERROR})
_MAX_RANKS = 4096
_V0_WORKERS = ("VllmWorkerProcess", "RayWorkerWrapper")  # never rank 0, which is the driver


def _named_in(ranks: RankMap, event: LogEvent) -> Culprit | None:
    """The process that a message names, as against the one that printed it."""
    if (rank := event.number("rank")) is not None:
        return _filled(ranks, Culprit(rank, event.speaker.pid, event.speaker.host))
    if (index := event.number("worker")) is not None:
        rank = ranks.of_worker_index(index, event.speaker.name)
        return None if rank is None else _filled(ranks, Culprit(rank))
    if (pid := event.number("pid")) is not None:
        rank = ranks.of_pid(pid, event.fields.get("ip"))
        if rank is None and "VllmWorkerProcess" in event.text and ranks.world_size == 2:
            rank = 1
        return _filled(ranks, Culprit(rank, pid))
    return None


def _printer_of(ranks: RankMap, event: LogEvent) -> Culprit | None:
    # An engine that runs a rank itself also schedules, and a fault there is not the rank's.
    scheduling = event.speaker.name.startswith("EngineCore") and not event.in_worker
    rank = None if scheduling else ranks.of_speaker(event)
    if rank is None and (event.relayed or not (event.in_worker or "Worker" in event.speaker.name)):
        return None
    return _filled(ranks, Culprit(rank, event.speaker.pid, event.speaker.host))


def victim(ranks: RankMap, death: LogEvent) -> Culprit | None:
    return _named_in(ranks, death) or (_printer_of(ranks, death) if death.kind is Kind.NATIVE_CRASH else None)


def _filled(ranks: RankMap, culprit: Culprit) -> Culprit:
    process = ranks.process_of(culprit.rank)
    return Culprit(culprit.rank, culprit.pid or process.pid, culprit.host or process.host) if process else culprit


def blame(story: LogStory, root: LogEvent, *, complete: bool) -> Culprit | None:
    """`complete` says that no more lines will come, so that a rank's silence means something."""
    ranks = story.rank_map
    if root.role is LineRole.CONSEQUENCE:
        return _first_to_die(story, root) if root.death else None
    if root.kind is Kind.COLLECTIVE_TIMEOUT:
        return _straggler(story, complete)
    named = _named_in(ranks, root)
    if root.kind in WAITING_KINDS and not _left_the_others_waiting(story, root):
        return None if root.repeated else named
    if root.kind in _SHARED_KINDS and (not complete or (root.kind is Kind.CONFIG_ERROR and root.vague)):
        return None
    if named and (named.rank is not None or root.kind is Kind.HOST_OOM):
        return named
    family = DEVICE_KINDS if root.kind in DEVICE_KINDS else {root.kind}
    alike = [event for event in story.fatal if event.role is LineRole.CAUSE and event.kind in family]
    if root.kind is Kind.ENGINE_EXCEPTION:
        alike = [event for event in alike if event.title == root.title]
    if root.kind in DEVICE_KINDS:
        # NCCL words a fault of its own rank's device this way.
        alike += [event for event in story.fatal if "own_device" in event.fields]
    if any(event.repeated for event in alike) or _may_be_several(ranks, alike) or _driver_was_first(story, root):
        return None
    suspects = [suspect for event in alike if (suspect := _printer_of(ranks, event))]
    if suspects:
        return _the_only(suspects, ranks)
    # A driver's or the kernel's message has no prefix; the worker that died next is the one it was about.
    anonymous = not root.speaker.name and not root.frame and root.kind is not Kind.HOST_OOM
    death = next((event for event in story.fatal if event.death), None)
    return _first_to_die(story, death) if anonymous and death and root.count == 1 else None


def _may_be_several(ranks: RankMap, alike: list[LogEvent]) -> bool:
    """A pid with no rank and a rank with no pid are one process only if they tell the same story."""
    who = [(event, suspect) for event in alike if (suspect := _printer_of(ranks, event))]
    unranked = [event for event, suspect in who if suspect.rank is None and suspect.pid is not None]
    return any(
        suspect.rank is not None
        and suspect.pid != other.speaker.pid
        and (other.signature != event.signature or (suspect.rank == 0 and other.speaker.name in _V0_WORKERS))
        for event, suspect in who
        for other in unranked
    )


def _driver_was_first(story: LogStory, root: LogEvent) -> bool:
    """In a V0 start, rank 0 raises in the engine's own process, which ends the others before they can report."""
    ranks = story.rank_map
    starting = story.stage is not None and not story.failed_while_ready
    own_device = root.kind in DEVICE_KINDS | {Kind.DEVICE_OOM}
    driver = ranks.driver_is_rank_zero and (ranks.world_size or 1) > 1 and ranks.of_speaker(root) == 0
    return starting and driver and not own_device


def _first_to_die(story: LogStory, death: LogEvent) -> Culprit | None:
    """Deaths that are reported alike are reported in no particular order."""
    alike = [event for event in story.fatal if event.signature == death.signature]
    victims = {victim(story.rank_map, event) for event in alike}
    return victims.pop() if len(victims) == 1 and not any(event.repeated for event in alike) else None


def _left_the_others_waiting(story: LogStory, root: LogEvent) -> bool:
    """A fault in the network shows on both ends. A call that fails on one rank alone ends in the engine's timeout."""
    timed_out = any(event.kind is Kind.ENGINE_STALL for event in (*story.fatal, *story.warnings))
    return root.kind is Kind.COLLECTIVE_ERROR and root.in_worker and timed_out


def _the_only(suspects: list[Culprit], ranks: RankMap) -> Culprit | None:
    ranked = {suspect.rank for suspect in suspects if suspect.rank is not None}
    pids = {(suspect.pid, suspect.host) for suspect in suspects if suspect.pid is not None}
    nameless = any(suspect.rank is None and suspect.pid is None for suspect in suspects)
    if len(ranked) > 1 or len(pids) > 1 or (nameless and ranks.world_size != 1):
        return None
    best = max(suspects, key=lambda suspect: (suspect.rank is not None, suspect.pid is not None))
    return None if best == Culprit(host=best.host) else best


def _straggler(story: LogStory, complete: bool) -> Culprit | None:
    """The one rank that is behind the others in a group's sequence of collectives, or that alone said nothing."""
    ranks = story.rank_map
    reports = [event for event in story.fatal if event.kind is Kind.COLLECTIVE_TIMEOUT and not event.relayed]
    waiting = {
        rank for event in reports if event.role is LineRole.CAUSE and (rank := ranks.of_speaker(event)) is not None
    }
    if not waiting or any(event.repeated for event in reports):
        return None
    if not complete and len(waiting) != ranks.world_size:
        return None
    behind = _behind(reports, ranks)
    if behind is None and complete:
        behind = _silent(waiting, reports, ranks)
    return None if behind is None else _filled(ranks, Culprit(behind))


def _behind(reports: list[LogEvent], ranks: RankMap) -> int | None:
    groups: dict[str, dict[int, tuple[int, int]]] = {}
    for event in reports:
        rank, completed = ranks.of_speaker(event), event.number("completed")
        if rank is not None and completed is not None:
            groups.setdefault(event.fields.get("group", ""), {})[rank] = completed, event.number("enqueued") or 0
    if not groups and (ranks.world_size or 0) == ranks.size("TP"):
        # With no group's name, numbers compare only where there is just one group.
        for event in reports:
            if (rank := ranks.of_speaker(event)) is not None and (sequence := event.number("sequence")) is not None:
                groups.setdefault("", {})[rank] = sequence, 0
    stragglers = set()
    for progress in groups.values():
        for measure in (0, 1):  # by work completed and, where that is level, by work enqueued
            counts = Counter(numbers[measure] for numbers in progress.values())
            if len(counts) > 1:
                stragglers |= {rank for rank, numbers in progress.items() if numbers[measure] == min(counts)}
                break
    return stragglers.pop() if len(stragglers) == 1 else None


def _silent(waiting: set[int], reports: list[LogEvent], ranks: RankMap) -> int | None:
    world, width = ranks.world_size, ranks.size("TP")
    one_node_of_several = (ranks.size("nodes") > 1 or ranks.headless) and len({event.source for event in reports}) == 1
    unnamed = any(event.in_worker and ranks.of_speaker(event) is None for event in reports)
    if not world or one_node_of_several or unnamed:
        return None
    missing = set(range(min(world, _MAX_RANKS))) - waiting
    # Only one tensor-parallel group may have been waiting.
    if len(missing) > 1 and width > 2 and len({rank // width for rank in waiting}) == 1:
        missing = {rank for rank in missing if rank // width == min(waiting) // width}
    return missing.pop() if len(missing) == 1 else None
