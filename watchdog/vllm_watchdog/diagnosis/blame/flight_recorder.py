"""Compares Flight Recorder dumps. They miss vLLM's hot path, so they can name a rank but never clear one."""

from collections.abc import Sequence

from vllm_collectors.observations import FlightRecord
from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.reasons import Statement, abstains
from vllm_watchdog.diagnosis.tracking.views import culprit_of
from vllm_watchdog.verdict import Evidence, Stance


def flight_recorder(scene: Scene) -> Statement:
    late = late_rank(scene.flight_records)
    if late is None:
        return abstains("No single rank is behind in the dumps." if scene.flight_records else "There are no dumps.")
    rank, text, is_whole_world = late
    evidence = (Evidence("flight_recorder", text),)
    process = tuple(culprit_of(each) for each in scene.ranks if each.rank == rank)[:1]
    if not process:
        return Statement(Stance.ABSTAINS, f"{text}, but it is not in sight.", evidence=evidence)
    # A rank that is late for one group may only be waiting in another.
    is_everyone = is_whole_world and len(scene.flight_records) == scene.topology.ranks
    # Behind a full launch queue, a victim's host is late too.
    is_enough = is_everyone and not scene.is_on_accelerators
    return Statement(Stance.NAMES, f"{text}.", process, is_enough_alone=is_enough, evidence=evidence)


def late_rank(records: Sequence[FlightRecord]) -> tuple[int, str, bool] | None:
    """The only rank that is behind in any group, a sentence, and whether that group holds every record."""
    late: dict[int, tuple[int, str, bool]] = {}
    for group in sorted({name for record in records for name in record.last_collectives}):
        members = {each.rank: each.last_collectives[group] for each in records if group in each.last_collectives}
        number, operation = max(members.values())
        for rank, (reached, _) in members.items():
            if reached < number and not late.get(rank, (0, "", False))[2]:
                text = f"Rank {rank} never reached collective {number} ({operation}) of group {group}"
                late[rank] = rank, text, len(members) == len(records)
    return next(iter(late.values())) if len(late) == 1 else None
