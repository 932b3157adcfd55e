"""The rules take the server's shape from every source, and never guess a size that they have not seen."""

import pytest

from tests.diagnosis.stacks import IN_ALL_REDUCE, IN_FORWARD, ON_DEVICE, RENDEZVOUS
from tests.diagnosis.world import ENGINE, FIRST_WORKER, World, starting, stuck, two_nodes
from vllm_collectors.observations import FlightRecord, Role
from vllm_collectors.vllm.arguments import ServerArguments

UNREAD_CONFIG = ServerArguments(["vllm", "serve", "m", "--port", "8000", "--config", "c.yaml"]).launch()
SCRIPT = ServerArguments(["python", "job.py"]).launch()


def engine_start(tensor, pipeline=1, pid=110):
    sizes = f"tensor_parallel_size={tensor}, pipeline_parallel_size={pipeline}, data_parallel_size=1"
    return (
        f"(EngineCore pid={pid}) INFO 12-25 10:00:00 [core.py:1] Initializing a V1 LLM engine (v0.32.0) with {sizes}\n"
    )


def launched(world, launch, title="VLLM::Worker_TP{}"):
    world.launch = launch
    for rank in range(world.ranks):
        world.change(FIRST_WORKER + rank, title=title.format(rank))
    return world


@pytest.mark.parametrize("field", ["log_events", "backlog_events"])
@pytest.mark.parametrize(
    ("logged", "named", "words"),
    [(None, set(), "is not known"), (4, set(), "2 of 4 ranks cannot be seen"), (2, {FIRST_WORKER}, "Rank 0 has been")],
)
def test_with_an_unread_config_a_rank_is_named_only_once_the_log_shows_that_all_are_here(logged, named, words, field):
    world = launched(stuck(IN_FORWARD, IN_ALL_REDUCE), UNREAD_CONFIG)
    if logged:
        world.log(engine_start(logged), field)
    assert (world.run(40).named, words in world.incident.summary) == (named, True)


@pytest.mark.parametrize(
    ("logged", "states"), [(None, {"starting", "unknown"}), (2, {"starting"}), (1, {"starting", "stalled"})]
)
def test_with_an_unread_config_a_node_may_be_waiting_for_another(logged, states):
    world = launched(starting(ranks=1), UNREAD_CONFIG, "VLLM::Worker")
    world.worker(0).threads = RENDEZVOUS
    if logged:
        world.log(engine_start(logged))
    assert world.run(200).states == states
    assert [gap.source for gap in world.verdict.gaps] == ([] if logged else ["config"])


def test_a_peer_that_could_read_the_config_tells_the_leader_its_sizes():
    leader, peer = two_nodes()
    launched(leader, UNREAD_CONFIG).run(10).show("0.32-rank1-stuck")
    peer.worker(1).threads = IN_FORWARD
    assert (leader.run(30).named, leader.verdict.topology.sizes["TP"].source) == ({FIRST_WORKER + 1}, "peers")


def test_the_log_gives_the_global_rank_of_a_worker_whose_group_spans_nodes():
    world = launched(World(2), UNREAD_CONFIG, "VLLM::Worker_PP1_TP{}")
    assert [each.rank for each in world.run(2).verdict.processes[2:]] == [None, None]
    world.log(engine_start(16, pipeline=2))
    assert [each.rank for each in world.run(2).verdict.processes[2:]] == [16, 17]


@pytest.mark.parametrize("title", ["VLLM::Worker", "ray::RayWorkerProc.run"])
@pytest.mark.parametrize(
    ("engines", "logged", "ranks"),
    [
        ((None, None), (0, 0), [None, None]),  # a dense model, whose engines each count from 0
        ((0, 1), (0, 0), [0, 1]),
        ((None, None), (1, 0), [1, 0]),  # a mixture of experts, whose engines share one count
        ((0, 1), (0, 1), [0, 1]),
    ],
)
def test_among_several_engines_a_logged_rank_counts_only_where_its_meaning_is_certain(title, engines, logged, ranks):
    world = World(1, engines=2)
    for number in range(2):
        engine, worker = ENGINE + number, FIRST_WORKER + number
        world.change(engine, title="ray::EngineCoreActor.run", engine=engines[number])
        world.change(worker, title=title, parent=engine if "VLLM" in title else 1, engine=engines[number], rank=None)
        line = f"world_size={max(logged) + 1} rank={logged[number]} local_rank=0 distributed_init_method=tcp://a:1"
        world.log(f"(Worker pid={worker}) INFO 12-25 10:00:00 [parallel_state.py:1] {line} backend=gloo\n")
    by_pid = {each.pid: each.rank for each in world.run(2).verdict.processes}
    assert [by_pid[FIRST_WORKER], by_pid[FIRST_WORKER + 1]] == ranks


def test_in_a_script_the_titles_show_that_a_set_of_dumps_is_whole():
    world = launched(stuck(ON_DEVICE, ON_DEVICE, ON_DEVICE), SCRIPT).run(30)
    last = [{"0": (number, "all_reduce")} for number in (8, 8, 7)]
    world.observe(flight_records=tuple(FlightRecord(rank=rank, last_collectives=last[rank]) for rank in range(3)))
    assert world.run(5).named == {FIRST_WORKER + 2}


def test_a_scripts_next_engine_may_be_smaller():
    world = launched(World(2), SCRIPT)
    world.log(engine_start(4))
    assert world.run(2).verdict.topology.ranks == 4
    world.log(engine_start(2, pid=111))
    assert world.run(2).verdict.topology.ranks == 2


@pytest.mark.parametrize(("title", "named"), [("VLLM::Worker_TP{1}", None), ("VLLM::Worker_DP{0}_TP{1}", 1)])
def test_watching_begun_late_reads_torchs_number_by_the_titles(title, named):
    """The log no longer says that there are two engines. Only workers that share a world have DP in their titles."""
    world = World(2, engines=2)
    for rank in range(4):
        world.change(FIRST_WORKER + rank, title=title.format(*divmod(rank, 2)))
    world.run(2).log("[rank1]: RuntimeError: CUDA error: an illegal memory access was encountered\n")
    culprit = world.run(10).incident.culprit
    assert (culprit and culprit.rank) == named


def test_an_engine_that_is_met_before_it_takes_its_title_is_not_counted_twice():
    world = World(1, 2)
    titled = world.engine(1).process
    world.change(titled.pid, role=Role.OTHER, engine=None, may_be_vllm=True)
    world.run(8).change(titled.pid, role=Role.ENGINE, engine=1, may_be_vllm=False)
    assert world.run(60).verdict.state == "idle"
