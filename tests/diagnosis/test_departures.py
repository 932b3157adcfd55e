"""An engine may leave a server that goes on. However it leaves, the rest is still watched."""

import random

import pytest

from tests.diagnosis.pairs import each_pair
from tests.diagnosis.stacks import IN_FORWARD, recorded
from tests.diagnosis.world import API, ENGINE, FIRST_WORKER, World, two_nodes
from vllm_collectors.observations import Role

RANK_0, RANK_1 = FIRST_WORKER, FIRST_WORKER + 1
NEXT_ENGINE, NEXT_RANK_1 = ENGINE + 5, FIRST_WORKER + 6
SHUTTING_DOWN = "INFO 12-25 10:00:00 [launcher.py:1] Shutting down FastAPI HTTP server.\n"

# vLLM ends an engine with SIGKILL to its whole tree, even in a clean shutdown.
WAYS_OUT = [0, None, -15, -9]
each_way_out = pytest.mark.parametrize("status", WAYS_OUT)


def script():
    return World(has_metrics=False, serves_http=False).run(200)


def end_engine(world, status, pids=(RANK_0, RANK_1, ENGINE)):
    for pid in pids:
        world.end(pid, status)
    return world


def build_next_engine(world, situation):
    stacks = recorded(situation)
    if NEXT_ENGINE not in world.actors:
        world.add(NEXT_ENGINE, Role.ENGINE, engine=0, start_ticks=9)
        for rank in (0, 1):
            world.add(FIRST_WORKER + 5 + rank, Role.WORKER, engine=0, rank=rank, parent=NEXT_ENGINE, start_ticks=9)
    for pid, name in [(NEXT_ENGINE, "EngineCore"), (NEXT_RANK_1 - 1, "Worker_TP0"), (NEXT_RANK_1, "Worker_TP1")]:
        world.actors[pid].threads = stacks[name]
    return world


def scaled_down(status):
    world = end_engine(World(1, 2).run(5).decode(0).run(5), status, (RANK_1, ENGINE + 1))
    world.gauges(1, running=3)  # vLLM keeps its series
    return world


def hang_rank_0(world):
    world.show("0.32-rank1-stuck", engine=0).worker(0).threads = IN_FORWARD
    return world


@each_way_out
@pytest.mark.parametrize("seconds_later", [0, 3, 60])
def test_after_a_scale_down_the_remaining_engines_stuck_rank_is_named(status, seconds_later):
    world = scaled_down(status).run(seconds_later)
    assert not world.incidents
    assert hang_rank_0(world).seconds_to_incident() <= 24
    assert (world.verdict.state, world.incident.kind, world.named) == ("stalled", "engine_stall", {RANK_0})
    assert (world.verdict.topology.ranks, world.verdict.topology.departed_engines) == (1, (1,))
    assert world.decode(0).run(5).incident is None


def test_an_engine_that_comes_back_counts_again():
    world = scaled_down(0).run(30)
    world.add(ENGINE + 1, Role.ENGINE, engine=1).threads = recorded("0.32-idle")["EngineCore"]
    assert world.run(2).verdict.topology.ranks == 2


def test_scaling_a_hung_engine_away_ends_its_incident():
    world = World(1, 2).run(5).decode(0).run(5).show("0.32-rank1-stuck", engine=1).run(30)
    assert world.incident
    assert end_engine(world, -9, (RANK_1, ENGINE + 1)).run(15).verdict.state == "serving"


def test_one_engines_crash_is_not_forgiven_by_anothers_progress():
    world = World(1, 2).run(5).decode(0).run(5)
    world.end(RANK_1, -11)
    world.run(1).end(ENGINE + 1, 0)
    assert (world.run(120).verdict.state, world.named) == ("crashed", {RANK_1})


@each_pair(status=WAYS_OUT, pause=[1, 3, 30], logs_a_shutdown=[True, False])
def test_a_script_that_builds_a_second_engine_has_not_crashed_and_is_still_watched(status, pause, logs_a_shutdown):
    world = script()
    if logs_a_shutdown:
        world.log(SHUTTING_DOWN)
    build_next_engine(end_engine(world, status).run(pause), "0.32-weights-slow").run(20)
    assert (build_next_engine(world, "0.32-idle").run(60).verdict.state, world.incidents) == ("idle", {})
    assert build_next_engine(world, "0.32-rank1-stuck").seconds_to_incident() <= 24
    assert (world.verdict.state, world.incident.culprit.rank, world.named) == ("stalled", 1, {NEXT_RANK_1})


@pytest.mark.parametrize("hung", [RANK_1, NEXT_RANK_1])
def test_a_script_that_keeps_both_engines_is_watched_in_each(hung):
    world = build_next_engine(script(), "0.32-idle").run(30)
    if hung == RANK_1:
        build_next_engine(world.show("0.32-rank1-stuck"), "0.32-idle")
    else:
        build_next_engine(world, "0.32-rank1-stuck")
    assert world.seconds_to_incident() <= 24
    assert world.run(5).named == {hung}


@pytest.mark.parametrize("keeps_the_first", [True, False])
def test_a_second_engine_that_never_starts_is_a_start_up_hang(keeps_the_first):
    world = script() if keeps_the_first else end_engine(script(), -9).run(2)
    assert 119 <= build_next_engine(world, "0.32-weights-stalled").seconds_to_incident() <= 132
    assert (world.incident.kind, world.incident.phase) == ("weight_load_hang", "startup")


def test_a_scripts_crash_ends_when_its_next_engine_runs():
    world = script()
    world.end(RANK_1, -11)
    end_engine(world.run(1), 0, (RANK_0, ENGINE))
    assert world.run(60).verdict.state == "crashed"
    assert build_next_engine(world, "0.32-weights-slow").run(20).incident
    assert (build_next_engine(world, "0.32-idle").run(10).verdict.state, len(world.incidents)) == ("idle", 1)


def test_a_node_of_workers_that_outlives_them_forgets_them_for_the_next():
    _, node = two_nodes()
    node.run(10).end(RANK_1, -9)
    assert node.run(30).verdict.state == "crashed"
    node.add(NEXT_RANK_1, Role.WORKER, engine=0, rank=1).threads = recorded("0.32-idle")["Worker_TP1"]
    assert [each.activity for each in node.run(10).verdict.processes if each.rank] == ["idle"]
    assert (node.incident, node.outcome.node_report.proof) == (None, None)


@pytest.mark.parametrize("seed", range(15))
def test_whatever_exits_and_however_a_hang_afterwards_never_goes_without_an_incident(seed):
    chance = random.Random(seed)
    world = World(2, 2).run(5).decode(0).run(5)
    others = [ENGINE + 1, FIRST_WORKER + 2, FIRST_WORKER + 3]
    for pid in chance.sample(others, chance.randint(1, 3)):
        world.end(pid, chance.choice([0, None, -15, -9]))
        world.run(chance.choice([0, 0, 0, 0.5, 5]))
    assert world.run(chance.choice([0, 30])).show("0.32-rank1-stuck", engine=0).run(40).incident


@pytest.mark.parametrize("has_port", [True, False])
def test_an_announced_stop_is_not_forgotten_however_slowly_the_engines_leave(has_port):
    world = World(0, 2, serves_http=has_port, has_metrics=has_port).run(10)
    world.observe(stop_announced=True)
    for pid in (ENGINE + 1, ENGINE):
        world.run(1).end(pid, -9)
        world.run(70)
    world.end(API, 1)
    assert (world.run(10).verdict.state, world.incidents) == ("stopped", {})


@each_way_out
def test_a_server_that_answers_with_no_engine_left_has_crashed(status):
    world = end_engine(World().run(5).decode().run(5), status)
    assert world.seconds_to_incident() <= 33
    assert (world.verdict.state, world.incident.kind) == ("crashed", "worker_died")


def test_an_engine_that_is_killed_with_requests_in_flight_is_no_scale_down():
    world = World(1, 2).run(5).decode(1).run(5).show("0.32-busy", engine=1)
    assert end_engine(world, -9, (RANK_1, ENGINE + 1)).run(60).incident


@pytest.mark.parametrize("phase", [0, 0.5, 1, 1.5])
def test_killing_a_stopped_engine_is_the_same_incident(phase):
    world = World(0, 2).run(10)
    world.change(ENGINE, state="T")
    world.run(30 + phase).end(ENGINE, -9)
    assert (len(world.run(60).incidents), world.verdict.state) == (1, "crashed")


def test_the_engines_of_a_node_that_is_scaled_away_are_not_missed():
    leader, peer = World(1, 2), World(1, 2, host="b", serves_http=False, has_metrics=False)
    for world, other in ((leader, 1), (peer, 0)):
        del world.actors[ENGINE + other], world.actors[FIRST_WORKER + other]
    leader.peers["b"] = peer
    del leader.metrics[1]
    leader.run(5).decode(0).run(5)
    end_engine(peer, 0, (RANK_1, ENGINE + 1, API))
    del leader.run(6).peers["b"]
    assert (leader.run(90).verdict.gaps, hang_rank_0(leader).run(30).named) == ((), {RANK_0})
