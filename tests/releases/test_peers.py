"""In a rolling upgrade, a leader and a peer are of different releases."""

import json
import os
import signal
from pathlib import Path

import jsonschema
import pytest

from tests.releases.surface import json_schemas
from tests.support.ports import HEAD, serving
from tests.support.programs import StandIn
from tests.support.waiting import need, wait_for

HERE = Path(__file__).parent
RELEASED_PAGE = json.loads((HERE / "a46ca18.json").read_text())["schemas"]["peer_page"]


def page_of_a46ca18(name):
    return json.loads((HERE / f"format-1/group/peer-{name}.json").read_text())


def playing(page):
    return serving(lambda connection: connection.sendall(HEAD + json.dumps(page).encode()))


def test_todays_leader_names_the_stuck_rank_on_a_page_of_the_first_release(tmp_path, cleanup, watch):
    server = cleanup(StandIn(tmp_path / "server", "--nnodes", 2, ranks=1))
    host, port = cleanup(playing(page_of_a46ca18("stuck")))
    leader = watch(server, "--peer", f"{host}:{port}", "--stall-after", "4s")
    leader.reaches("idle")
    (server.faults / "wait").touch()
    server.generate()
    culprit = wait_for(lambda: (leader.status()["incident"] or {}).get("culprit"), "a culprit")
    assert (culprit["rank"], culprit["host"]) == (1, "node-b")


@pytest.mark.parametrize("kind", ["worker_died", "a_kind_of_the_future"])
def test_todays_leader_takes_over_a_crash_from_an_earlier_or_a_later_release(server, cleanup, watch, kind):
    page = page_of_a46ca18("crashed")
    page["report"] |= {"proof_age": 0, "proof": page["report"]["proof"] | {"kind": kind}}
    if kind != "worker_died":
        page["report"] |= {"state": "brooding", "novelty": {"a": 1}}
        page["report"]["views"][0] |= {"activity": "dozing", "role": "router"}
    host, port = cleanup(playing(page))
    leader = watch(server, "--peer", f"{host}:{port}")
    incident = wait_for(lambda: leader.status()["incident"], "an incident")
    assert (incident["kind"], incident["culprit"]["host"], incident["culprit"]["rank"]) == (kind, "node-b", 1)
    assert not [gap for gap in leader.status()["gaps"] if gap["source"] == "peers"]
    assert leader.metric("incidents_total", kind=kind) == 1
    assert kind in leader.get("/").text
    assert kind.encode() in leader.dump()["report.md"]


def test_todays_page_has_only_values_that_the_first_release_accepts(server, watch):
    """That release drops a whole page for one enum value that it does not know."""
    peer = watch(server)
    wait_for(lambda: all(each["frame"] for each in peer.reaches("idle")["processes"]), "every stack")
    pages = [peer.get("/observations?sample=True&stall=&output_age=1.0").json()]
    os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGKILL)
    peer.reaches("crashed")
    pages.append(peer.get("/observations").json())
    assert (bool(pages[0]["stacks"]), pages[1]["report"]["proof"]["kind"]) == (True, "worker_died")
    for page in pages:
        jsonschema.validate(page, RELEASED_PAGE)


def test_no_value_has_been_added_to_an_enum_that_the_first_release_reads_from_a_peer():
    """To add one, send the nearest old value in the old field, and the new one in a new field."""
    today = json_schemas()["peer_page"]["$defs"]
    released = {name: shape["enum"] for name, shape in RELEASED_PAGE["$defs"].items() if "enum" in shape}
    assert {name: today[name]["enum"] for name in released} == released


@pytest.mark.releases
@pytest.mark.parametrize("older", ["leader", "peer"])
def test_the_first_releases_own_code_works_with_todays(tmp_path, cleanup, watch, older):
    folder = Path(os.environ.get("FIRST_RELEASE", "/nonexistent"))
    need(folder.is_dir(), "needs the code of a46ca18: run `make test-releases`")
    environ = {older: {"PYTHONPATH": f"{folder}/collectors:{folder}/watchdog"}}
    first, second = (cleanup(StandIn(tmp_path / name)) for name in ("first", "second"))
    peer = watch(second, "--node-name", "b", name="peer", env=environ.get("peer"))
    leader = watch(first, "--peer", peer.url, "--stall-after", "4s", name="leader", env=environ.get("leader"))
    assert ["topology" in each.reaches("idle") for each in (leader, peer)] == [older == "peer", older == "leader"]
    for each in (first, second):
        each.generate()
    (first.faults / "wait").touch()
    (second.faults / "rank1").touch()
    culprit = wait_for(lambda: (leader.status()["incident"] or {}).get("culprit"), "a culprit")
    assert (culprit["host"], culprit["pid"]) == ("b", second.titled("VLLM::Worker_TP1"))
    (first.faults / "wait").unlink()
    leader.reaches("serving")
    os.kill(pid := second.titled("VLLM::Worker_TP0"), signal.SIGKILL)
    assert leader.reaches("crashed")["incident"]["culprit"]["pid"] == pid
