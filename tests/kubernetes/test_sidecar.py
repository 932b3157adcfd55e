"""The whole watchdog with --pod, against the mock API."""

import os
import signal

from tests.diagnosis.world import raised
from tests.support.waiting import wait_for


def test_the_pods_log_and_status_explain_a_death_and_an_event_tells_of_it(api, server, watch):
    api.pod["metadata"]["namespace"] = "team"
    api.pod["spec"] = {"nodeName": "gpu-1", "containers": [{"name": "vllm", "image": "vllm:x"}]}
    watchdog = watch(server, *api.options, env=api.environ)
    assert not [gap for gap in watchdog.reaches("idle")["gaps"] if gap["source"].startswith("pod")]
    worker = server.titled("VLLM::Worker_TP1")
    api.write(*raised(worker, "Worker_TP1", "RuntimeError: only the API has this").splitlines(keepends=True))
    incident = watchdog.reaches("stalled")["incident"]
    assert (incident["kind"], incident["culprit"]["rank"]) == ("engine_exception", 1)
    place = [incident["circumstances"][name] for name in ("node", "namespace", "workload", "image")]
    assert place == ["gpu-1", "team", api.pod["metadata"]["name"], "vllm:x"]
    assert any(b"only the API has this" in data for name, data in watchdog.dump().items() if name.startswith("logs/"))
    server.kill()
    api.terminate(137, "OOMKilled")
    wait_for(lambda: any(each["message"].startswith("host_oom") for each in list(api.events.values())), "an Event")
    assert len(watchdog.incidents()) == 1


def test_a_kill_at_the_end_of_a_deletions_grace_period_is_no_crash(api, server, watch):
    api.delete()
    watchdog = watch(server, *api.options, env=api.environ)
    watchdog.reaches("idle")
    wait_for(lambda: len(api.requests) >= 3, "the watch and the log")
    watchdog.dump()  # some turns of the loop
    os.killpg(server.pid, signal.SIGKILL)
    watchdog.reaches("stopped")
    assert watchdog.incidents() == []


def test_without_rights_it_says_so_and_still_names_the_rank(api, server, watch):
    api.failure = 403
    watchdog = watch(server, *api.options, "--stall-after", "4s", env=api.environ)
    (server.faults / "rank1").touch()
    server.generate()
    assert watchdog.reaches("stalled")["incident"]["culprit"]["rank"] == 1
    for right in ("get pods/log", "watch pods", "create events"):
        watchdog.printed(f"may not {right}")
    assert watchdog.metric("collector_up", collector="pod_log") == 0
