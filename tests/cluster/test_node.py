"""The DaemonSet, in a cluster of one node. The tests of a class follow one pod, in order."""

import json
from types import SimpleNamespace

import pytest

from tests.cluster.agents import Agent, PlainPod
from tests.cluster.pods import SIDECAR, install
from tests.cluster.prometheus import firing_alerts
from tests.cluster.servers import StandIn, chosen_server
from tests.real.judging import caught
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

_KILL_RANK_1 = """
for process in /proc/[0-9]*; do
    grep -qa '^VLLM::Worker_TP1' $process/cmdline && echo ${process#/proc/} && kill -KILL ${process#/proc/}
done; true
"""


@pytest.fixture(scope="class")
def scene(new_namespace):
    with (
        new_namespace() as tenant,
        new_namespace() as own,
        PlainPod(tenant, "chat-0", chosen_server()) as pod,
        Agent(own, tenant) as agent,
    ):
        yield SimpleNamespace(pod=pod, agent=agent, watcher=lambda: agent.watcher_of(pod="chat-0"))


class TestAPodThatWasThereFirst:
    def test_it_is_found_with_every_source_and_its_evidence_needs_the_token(self, scene):
        watcher = scene.watcher()
        wait_for(lambda: watcher.reaches("idle")["gaps"] == [], watcher.status)
        assert watcher.id == f"{scene.pod.namespace.name}_chat-0_main_8000"
        assert [watcher.get(path, headers={}).status_code for path in ("/dump", "/", "/metrics")] == [401] * 3
        assert scene.agent.get("/metrics", headers={}).status_code == 200

    def test_a_hang_is_named_posted_alerted_and_bundled_with_the_pods_log(self, scene, tmp_path):
        watcher, pod = scene.watcher(), scene.pod
        incident = caught(watcher, "engine_stall", rank=1, host=pod.name, within=25, since=pod.hang())
        assert f"/servers/{watcher.id}/incidents/{incident['id']}/dump" in pod.shows_event("VllmStalled")
        [alert] = firing_alerts(scene.agent, tmp_path)
        assert alert["annotations"]["summary"] == "vLLM on chat-0 is stalled: engine_stall, rank 1."
        assert (alert["labels"]["namespace"], alert["labels"]["workload"]) == (pod.namespace.name, "chat-0")
        assert b"APIServer pid=" in b"".join(data for name, data in watcher.dump().items() if name.startswith("logs/"))
        assert "Rank 1" in scene.agent.shell("vllm-watchdog status || true", SIDECAR)
        [line] = [json.loads(line) for line in scene.agent.output().splitlines() if line.startswith("{")]
        assert line["server"] == watcher.id

    def test_an_upgrade_during_the_hang_touches_no_workload_and_keeps_the_incident(self, scene):
        before, [incident] = scene.pod.state()["containerStatuses"], scene.watcher().incidents()
        scene.agent.upgrade("--set", "watchdog.startupStallAfter=200s")
        assert scene.pod.state()["containerStatuses"] == before
        assert scene.watcher().reaches("stalled")["incident"]["id"] == incident["id"]
        scene.pod.shell("rm /faults/rank1")
        scene.watcher().reaches("idle", "serving")

    def test_a_killed_worker_is_named_and_the_restarted_container_is_the_same_server(self, scene):
        watcher, pod = scene.watcher(), scene.pod
        [on_the_node] = [each["pid"] for each in watcher.status()["processes"] if each["rank"] == 1]
        watcher.expect("worker_died", rank=1, pid=on_the_node, within=5)
        in_the_pod = int(pod.shell(_KILL_RANK_1))
        incident = watcher.reaches("crashed")["incident"]
        assert (incident["kind"], incident["culprit"]["rank"]) == ("worker_died", 1)
        assert incident["culprit"]["pid"] == on_the_node != in_the_pod
        wait_for(lambda: pod.restarts() == {"main": 1}, "a restart")
        pod.wait_until_serving()
        assert watcher.reaches("idle")["incident"] is None

    def test_an_error_is_tied_to_its_rank_by_the_pid_in_the_new_containers_log(self, scene):
        watcher, pod = scene.watcher(), scene.pod
        [on_the_node] = [each["pid"] for each in watcher.status()["processes"] if each["rank"] == 1]
        watcher.expect("engine_exception", pid=on_the_node, within=6)
        pod.hang("raise")
        incident = watcher.reaches("stalled", "crashed")["incident"]
        assert (incident["kind"], incident["culprit"]["pid"]) == ("engine_exception", on_the_node)
        assert incident["evidence"][0]["file"] == "container main"
        pod.shell("rm /faults/rank1; " + _KILL_RANK_1)
        wait_for(lambda: pod.restarts() == {"main": 2}, "a restart", 120)
        pod.wait_until_serving()
        watcher.reaches("idle")

    def test_deleting_it_opens_no_incident_its_series_expire_and_its_bundles_remain(self, scene):
        watcher = scene.watcher()
        before = watcher.incident_ids()
        scene.pod.namespace.kubectl("delete", "pod", "chat-0")
        assert watcher.reaches("stopped")["incident"] is None
        wait_for(lambda: scene.agent.servers() == [], "the server to be dropped")
        assert "chat-0" not in scene.agent.get("/metrics").text
        assert (len(before), watcher.incident_ids()) == (3, before)
        assert all("verdict.json" in watcher.dump(f"/incidents/{each}/dump") for each in before)


def test_consent_opting_out_sidecars_and_a_group(new_namespace, cleanup):
    tenant, own, server = cleanup(new_namespace()), cleanup(new_namespace()), StandIn()
    agent = cleanup(Agent(own, tenant, recovery={"restartAfter": "5s"}))

    def pod(name, labels=None, **annotations):
        asked = {"stall-after": "4s", **annotations}
        metadata = {"labels": labels or {}, "annotations": {f"vllm-watchdog/{key}": asked[key] for key in asked}}
        return PlainPod(tenant, name, server, metadata=metadata)

    def member(index):
        labels = {"name": "big", "group-key": "k", "worker-index": str(index)}
        return pod(f"big-{index}", {f"leaderworkerset.sigs.k8s.io/{key}": labels[key] for key in labels})

    started = [pod("consents", restart="true"), pod("plain"), pod("out", enabled="false"), member(1), member(0)]
    consents, plain, *_ = map(cleanup, [*started, install(tenant, server)])
    leader = agent.watcher_of(pod="big-0", workload="big")
    wait_for(lambda: {each["host"] for each in leader.status()["processes"]} == {"big-0", "big-1"}, leader.status)
    assert sorted(each["pod"] for each in agent.servers()) == ["big-0", "big-1", "consents", "plain"]
    for each in (plain, consents):
        each.hang()
    wait_for(lambda: consents.restarts() == {"main": 1}, "the restart of the pod that consents")
    assert (agent.listed(pod="plain")["state"], plain.restarts()) == ("stalled", {"main": 0})
