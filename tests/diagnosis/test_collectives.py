import pytest

from tests.diagnosis.stacks import IN_ALL_REDUCE, IN_FORWARD, ON_DEVICE
from tests.diagnosis.world import stuck
from vllm_collectors.observations import FlightRecord


def with_records(world, *numbers):
    records = (
        FlightRecord(rank=rank, last_collectives={"0": (n, "nccl:all_reduce")}) for rank, n in enumerate(numbers)
    )
    world.run(30).observe(flight_records=tuple(records))
    return world.run(30).incident


@pytest.mark.parametrize(("numbers", "confidence"), [((8, 7), "certain"), ((8, 8), "likely"), ((7, 8), "likely")])
def test_dumps_can_confirm_a_culprit_but_never_clear_one(numbers, confidence):
    incident = with_records(stuck(IN_ALL_REDUCE, IN_FORWARD), *numbers)
    assert (incident.culprit.rank, incident.confidence) == (1, confidence)


@pytest.mark.parametrize(("numbers", "rank"), [((8, 8, 7), 2), ((8, 7, 7), None), ((8, 7), None)])
def test_when_all_wait_alike_a_full_set_of_dumps_names_the_one_late_rank(numbers, rank):
    culprit = with_records(stuck(ON_DEVICE, ON_DEVICE, ON_DEVICE), *numbers).culprit
    assert (culprit and culprit.rank) == rank
