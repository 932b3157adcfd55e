import pytest

from tests.support.ports import HEAD, serving
from tests.support.waiting import wait_for
from vllm_collectors import peers
from vllm_collectors.observations import PeerPage
from vllm_collectors.peers import PeerCollector, leader_worker_set_peers


@pytest.mark.parametrize(("index", "expected"), [("0", ["llm-0-1.llm.prod", "llm-0-2.llm.prod"]), ("1", [])])
def test_a_leader_finds_its_workers_from_its_variables(index, expected):
    environ = {"LWS_LEADER_ADDRESS": "llm-0.llm.prod", "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": index}
    assert leader_worker_set_peers(environ) == expected


def test_every_address_of_a_name_is_asked_with_the_token_and_a_silent_one_is_unreachable(monkeypatch):
    monkeypatch.setattr(peers, "_resolve", lambda _: ["127.0.0.1", "127.0.0.2"])
    with (
        serving(lambda connection: connection.sendall(HEAD + b"page")) as (_, port),
        serving(lambda connection: connection.recv(1), ("127.0.0.2", port)),
    ):
        collector = PeerCollector(["localhost"], port, lambda: {"Authorization": "Bearer t"})

        def pages():
            found = {item.peer: item.body for item in collector.collect() if isinstance(item, PeerPage)}
            return found == {f"http://127.0.0.1:{port}": b"page", f"http://127.0.0.2:{port}": None}

        assert wait_for(pages, "both addresses")
