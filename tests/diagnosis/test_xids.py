import pytest

from tests.diagnosis.world import FIRST_WORKER, World, serving
from tests.logs.reading import verdict_of
from vllm_collectors.observations import Xid
from vllm_watchdog.diagnosis.inputs import Limits

RANK_1 = FIRST_WORKER + 1
RESTARTING = Limits(restart_after=30)


def report(world, code, pid=RANK_1, **details):
    world.observe(xids=(Xid(life=world.life, code=code, pid=pid, **{"text": f"Xid {code}", **details}),))
    return world


@pytest.mark.parametrize(("code", "rank"), [(79, 1), (31, 1), (13, 1), (119, None), (145, None), (149, None)])
def test_a_fatal_xid_with_no_progress_after_it_means_the_same_live_as_in_a_log(code, rank):
    world = report(serving(), code)
    assert world.seconds_to_incident() <= 3.5
    logged = verdict_of([f"NVRM: Xid (PCI:0000:3b:00): {code}, pid=9, name=python3, Fatal"]).incident
    assert (world.incident.kind, world.incident.culprit and world.incident.culprit.rank) == (logged.kind, rank)


@pytest.mark.parametrize("codes", [(13, 79), (79, 13), (*[13] * 100, 79, 45)])
def test_the_worst_xid_wins_and_a_fallen_gpu_gets_no_restart(codes):
    world = serving(limits=RESTARTING).show("0.32-rank1-stuck")
    for code in codes:
        report(world, code).run(5 / len(codes) + 0.5)
    assert (world.run(60).incident.kind, len(world.incidents), world.outcome.is_restart_due) == (
        "hardware_fault",
        1,
        False,
    )
    assert [each.text for each in world.incident.evidence] == ["Xid 79", "Xid 13"]


def test_a_gpu_that_falls_off_at_the_end_of_a_hang_gets_no_restart_either():
    world = serving(limits=RESTARTING).show("0.32-rank1-stuck").run(25)
    world.end(RANK_1, -6)
    assert report(world.run(10), 79).outcome.is_restart_due
    assert not world.run(1).outcome.is_restart_due


def test_the_same_xid_on_two_ranks_names_neither():
    assert report(report(serving(), 31), 31, FIRST_WORKER).run(10).incident.culprit is None


@pytest.mark.parametrize(
    ("code", "details"),
    [
        *((code, {}) for code in (43, 45, 63, 92, 154)),
        (94, {"is_shared": True}),
        (31, {"is_shared": True}),
        (109, {"is_shared": True}),
        (145, {"text": "Xid 145, RLW_RXPIPE Nonfatal"}),
        (145, {"is_drivers_text": False}),
    ],
)
def test_an_informational_xid_or_a_neighbours_is_no_fault(code, details):
    world = report(World().run(10), code, **details).run(30)
    assert (world.verdict.state, world.incidents) == ("idle", {})


@pytest.mark.parametrize(("age", "is_shown"), [(0, True), (600, False)])
def test_an_xid_that_is_only_a_clue_is_evidence_of_the_stall_that_follows_it(age, is_shown):
    world = report(World().run(10), 145, is_drivers_text=False).run(age).show("0.32-rank1-stuck").run(30)
    assert (world.incident.kind, "Xid 145" in [each.text for each in world.incident.evidence]) == (
        "engine_stall",
        is_shown,
    )
