import threading
from dataclasses import replace

import pytest

from tests.diagnosis.world import World
from tests.support.ports import HEAD, serving, silence
from tests.support.waiting import wait_for
from vllm_collectors.launchers.leader_worker_set import leader_worker_set_peers
from vllm_collectors.observations import PeerPage
from vllm_collectors.probes import peers
from vllm_collectors.probes.peers import NamedPeers, PeerCollector
from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.evidence.capture import NodePage
from vllm_watchdog.live.peer_intake import PeerIntake
from vllm_watchdog.plumbing.codec import to_json


@pytest.mark.parametrize(("index", "expected"), [("0", ["llm-0-1.llm.prod", "llm-0-2.llm.prod"]), ("1", [])])
def test_a_leader_finds_its_workers_from_its_variables(index, expected):
    environ = {"LWS_LEADER_ADDRESS": "llm-0.llm.prod", "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": index}
    assert leader_worker_set_peers(environ) == expected


def answering(host):
    def answer(connection):
        connection.sendall(HEAD + to_json(NodePage(at=1, instance=host, report=NodeReport(host=host))))

    return answer


def test_each_node_behind_one_name_counts_once_from_the_first_round_after_the_lookup(monkeypatch):
    is_resolved = threading.Event()
    monkeypatch.setattr(peers, "_resolve", lambda _: is_resolved.wait(60) and ["127.0.0.1", "127.0.0.2"])
    with serving(answering("b")) as (_, port), serving(answering("c"), ("127.0.0.2", port)):
        collector, intake, world = PeerCollector(NamedPeers(["localhost"], port).urls, dict), PeerIntake(), World()

        def ask():
            pages = [item for item in collector.collect() if isinstance(item, PeerPage)]
            world.observe(peers=tuple(intake.read(replace(page, at=world.now)) for page in pages))
            world.run(1)
            return len(pages)

        assert ask() == 1  # by name
        is_resolved.set()
        wait_for(lambda: ask() == 2, "both addresses")
    assert sorted(each.report.host for each in world.fold_state.last_answers.values()) == ["b", "c"]
    assert (len(intake.environments()), world.verdict.gaps) == (2, ())


def test_every_address_of_a_name_is_asked_with_the_token_and_a_silent_one_is_unreachable(monkeypatch):
    monkeypatch.setattr(peers, "_resolve", lambda _: ["127.0.0.1", "127.0.0.2"])
    requests = []
    with (
        serving(lambda connection: connection.sendall(HEAD + b"page"), requests=requests) as (_, port),
        serving(silence, ("127.0.0.2", port)),
    ):
        collector = PeerCollector(NamedPeers(["localhost"], port).urls, lambda: {"Authorization": "Bearer t"})

        def pages():
            found = {item.peer: item.body for item in collector.collect() if isinstance(item, PeerPage)}
            return found == {f"http://127.0.0.1:{port}": b"page", f"http://127.0.0.2:{port}": None}

        assert wait_for(pages, "both addresses")
    assert b"Authorization: Bearer t" in requests[-1]
