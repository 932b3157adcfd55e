import pytest

from tests.diagnosis.stacks import IN_ALL_REDUCE, IN_FORWARD, RENDEZVOUS
from tests.diagnosis.world import API, ENGINE, FIRST_WORKER, RESET, World, raised, starting, two_nodes
from vllm_collectors.observations import Answer, Life

REMOTE = FIRST_WORKER + 1


def hang(leader, peer):
    leader.show("0.32-rank1-stuck")
    peer.actors[REMOTE].threads = IN_FORWARD


@pytest.mark.parametrize("clock_offset", [0, 3600, -3600])
def test_a_stuck_rank_on_another_node_is_named_with_its_host(clock_offset):
    leader, peer = two_nodes(clock_offset=clock_offset)
    hang(leader.run(10), peer)
    assert leader.seconds_to_incident() <= 24
    assert (leader.incident.culprit.rank, leader.incident.culprit.host) == (1, "b")
    assert not leader.run(200).peers["b"].incidents
    assert leader.decode().run(3).incident is None


@pytest.mark.parametrize("status", [0, 1, -6])
def test_a_killed_rank_on_another_node_is_named_and_never_the_local_one_that_follows_it(status):
    leader, peer = two_nodes()
    leader.run(5).decode().run(10).show("0.32-busy")
    peer.end(REMOTE, -9)
    leader.log(raised(FIRST_WORKER, "Worker_TP0", RESET))
    leader.run(1).end(FIRST_WORKER, status)
    leader.run(4)
    assert (leader.incident.kind, leader.incident.culprit.host, leader.named) == ("worker_died", "b", {REMOTE})
    leader.peers["b"] = None
    assert (leader.run(120).incident.culprit.host, len(leader.incidents)) == ("b", 1)


def test_a_rank_that_vllm_kills_for_losing_its_peer_is_no_rival_to_the_peer():
    leader, peer = two_nodes()
    leader.run(5).decode().run(10).show("0.32-busy")
    peer.end(REMOTE, -9)
    leader.log(raised(FIRST_WORKER, "Worker_TP0", RESET))
    leader.end(ENGINE, -15, delay=0.2)
    leader.end(FIRST_WORKER, -9, delay=0.35)
    assert (leader.run(6).incident.culprit.host, leader.named) == ("b", {REMOTE})


@pytest.mark.parametrize("delay", [0.0, 0.2, 0.9, 2.0])
def test_a_peers_death_is_no_shutdown_to_a_leader_that_has_no_log(delay):
    leader, peer = two_nodes()
    leader.run(5).decode().run(10).show("0.32-busy")
    peer.end(REMOTE, -9)
    for pid, status in ((ENGINE, -9), (FIRST_WORKER, -9), (API, 0)):
        leader.end(pid, status, delay=delay)
    leader.answer = Answer.CLOSED
    assert (leader.run(8).incident.kind, leader.named, leader.verdict.state) == ("worker_died", {REMOTE}, "crashed")


def test_a_death_on_a_peer_after_the_leader_has_left_in_order_is_no_incident():
    leader, peer = two_nodes()
    leader.run(5).decode().run(10).show("0.32-busy")
    for pid, status in ((ENGINE, -9), (FIRST_WORKER, -9), (API, 0)):
        leader.end(pid, status)
    leader.answer = Answer.CLOSED
    leader.run(1)
    peer.end(REMOTE, -9)
    assert (leader.run(8).incidents, leader.verdict.state) == ({}, "stopped")


def test_a_stopped_rank_on_another_node_is_named_until_it_resumes():
    leader, peer = two_nodes()
    leader.run(10)
    peer.change(REMOTE, state="T")
    assert leader.seconds_to_incident() <= 6
    peer.change(REMOTE, state="S")
    assert (leader.run(6).incident, leader.named) == (None, {REMOTE})


def test_a_new_leader_does_not_adopt_the_crash_that_a_peer_still_shows():
    _, peer = two_nodes()
    peer.run(5).end(REMOTE, -9)
    leader = starting(ranks=1, tensor_parallel=2, nodes=2)
    leader.worker(0).threads, leader.peers["b"] = RENDEZVOUS, peer.run(600)
    assert leader.run(200).states == {"starting"}


@pytest.mark.parametrize("carries_on", [True, False])
def test_an_error_on_a_node_of_workers_is_an_incident_only_if_the_group_does_not_carry_on(carries_on):
    leader, peer = two_nodes()
    leader.run(5).decode().run(10)
    peer.log(raised(REMOTE, "Worker_TP1", "IndexError: list index out of range"))
    if not carries_on:
        leader.show("0.32-rank1-raised")
    leader.run(15)
    assert (leader.named, len(peer.incidents)) == ((set(), 0) if carries_on else ({REMOTE}, 1))


def test_an_unreachable_peer_is_reported_and_not_blamed():
    leader, _ = two_nodes()
    leader.run(10).peers["b"] = None
    assert not leader.decode().run(300).incidents
    assert [gap.source for gap in leader.verdict.gaps] == ["peers"]
    assert [each.activity for each in leader.verdict.processes if each.host == "b" and each.rank] == ["unknown"]
    leader.show("0.32-rank1-stuck").worker(0).threads = IN_ALL_REDUCE
    assert (leader.run(30).incident.kind, leader.named) == ("engine_stall", set())


def test_a_crashed_peer_that_leaves_dns_has_not_recovered():
    leader, peer = two_nodes()
    leader.run(10)
    peer.end(REMOTE, -9)
    del leader.run(10).peers["b"]
    assert (leader.run(600).verdict.state, leader.incident.culprit.host) == ("crashed", "b")
    assert [gap.source for gap in leader.verdict.gaps] == ["peers"]


@pytest.mark.parametrize(("is_replaced", "gaps"), [(False, ["peers"]), (True, [])])
def test_a_peer_that_leaves_dns_is_missed_for_as_long_as_its_ranks_are(is_replaced, gaps):
    leader, _ = two_nodes()
    del leader.run(10).peers["b"]
    if is_replaced:
        leader.peers["c"] = two_nodes()[1]
        leader.peers["c"].host = "c"
    assert [gap.source for gap in leader.run(300).verdict.gaps] == gaps


def test_a_peers_incident_ends_when_a_healthy_node_has_taken_over_its_rank():
    leader, peer = two_nodes()
    leader.run(10)
    peer.change(REMOTE, state="T")
    del leader.run(10).peers["b"]
    assert leader.run(100).incident
    leader.peers["c"] = two_nodes()[1]
    leader.peers["c"].host = "c"
    assert (leader.run(10).verdict.state, leader.verdict.gaps) == ("idle", ())


def test_the_next_server_does_not_inherit_the_last_ones_peers():
    leader, _ = two_nodes()
    del leader.run(10).peers["b"]
    alone = World(0)
    leader.life, leader.launch, leader.actors = Life(API, 2), alone.launch, alone.actors
    assert (leader.run(20).verdict.topology.ranks, leader.verdict.gaps) == (1, ())


def test_a_leader_waits_for_a_peer_that_still_loads_and_names_it_when_it_stops():
    leader, peer = two_nodes(starting(ranks=1, tensor_parallel=2, nodes=2))
    leader.worker(0).threads = RENDEZVOUS
    peer.show("0.32-weights-slow").actors[REMOTE].bytes_per_second = 1 << 20
    assert leader.run(600).states == {"starting"}
    peer.actors[REMOTE].bytes_per_second = 0
    assert leader.seconds_to_incident() <= 125
    assert (leader.incident.kind, leader.incident.culprit.host) == ("weight_load_hang", "b")
