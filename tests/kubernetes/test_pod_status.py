import time
from types import SimpleNamespace

import pytest

from tests.kubernetes.manifests import CONTAINER_ID, manifest, pod
from tests.kubernetes.mock_api import POD
from tests.kubernetes.pod import Calls
from vllm_collectors.kubernetes import pod_status
from vllm_collectors.kubernetes.api import KubeError
from vllm_collectors.kubernetes.lifetimes import Lifetimes
from vllm_collectors.kubernetes.pod_status import PodStatusCollector
from vllm_collectors.kubernetes.pod_watch import OnePod, PodWatch
from vllm_collectors.kubernetes.pods import PodPlace
from vllm_collectors.observations import OomKill, StopNotice
from vllm_collectors.retries import BackOff
from vllm_collectors.system.containers import Container


def watching(api, container, name="vllm"):
    watch = PodWatch(api.client(), {"fieldSelector": f"metadata.name={POD}"})
    return Calls(PodStatusCollector(watch, name, Lifetimes(container.table)))


@pytest.fixture
def status(api, container):
    status = watching(api, container)
    status.until(lambda: status.collector.uid)
    return status


@pytest.mark.parametrize(("code", "meaning"), [(0, 0), (1, 1), (137, -9), (139, -11), (255, 255)])
def test_an_exit_code_goes_to_the_life_that_ended_and_not_to_its_successor(api, container, status, code, meaning):
    old = container.life
    container.end()
    container.start()
    api.terminate(code)
    [ended] = status.until(lambda: status.items)
    assert (ended.pid, ended.status) == (old.pid, meaning)


def test_an_oom_kill_is_reported_once_even_with_exit_code_0(api, container, status):
    container.end()
    api.terminate(0, "OOMKilled")
    status.until(lambda: status.items)
    api.cut_connections()
    api.delete()
    status.until(lambda: StopNotice() in status.items)
    assert [each.life for each in status.items if isinstance(each, OomKill)] == [container.life]


@pytest.mark.parametrize("seconds", [-600, 600], ids=["an earlier container", "a script that lived on"])
def test_an_end_at_another_time_is_not_this_servers(api, container, status, seconds):
    container.end()
    api.terminate(137, "OOMKilled", at=time.time() + seconds)
    api.delete()
    assert status.until(lambda: status.items) == [StopNotice()]


def test_the_container_is_the_one_that_the_server_runs_in(api, container, monkeypatch):
    monkeypatch.setattr(pod_status, "container_of", {container.life.pid: Container(CONTAINER_ID)}.get)
    api.pod = manifest(POD, spec={"containers": [{"name": "vllm"}, {"name": "main"}]})
    status = watching(api, container, None)
    status.until(lambda: status.collector.uid)
    assert (status.collector.container, status.problem) == ("main", None)


def test_under_the_node_agent_it_says_where_the_servers_own_container_runs(container):
    containers = [{"name": "proxy", "image": "proxy:1"}, {"name": "main", "image": "vllm:x"}]
    one = OnePod(pod(spec={"containers": containers}), SimpleNamespace(problem=None))
    status = Calls(PodStatusCollector(one, "main", Lifetimes(container.table)))
    status.call()
    assert status.place == PodPlace(node="gpu-1", namespace="team", workload="chat-0", container="main", image="vllm:x")


def test_a_throttled_client_waits_ever_longer_and_at_least_as_long_as_it_is_told():
    back_off, throttled = BackOff(1.0, 30.0), KubeError("Too many requests.", 429)
    assert all(least <= throttled.pause(back_off) <= 1.5 * least for least in (1, 2, 4, 8, 16, 30, 30))
    back_off.reset()
    assert 20 <= KubeError("Too many requests.", 429, 20).pause(back_off) <= 30


def test_without_the_right_it_names_it(api, container):
    api.failure = 403
    status = watching(api, container)
    assert "may not watch pods" in status.until(lambda: status.problem)


def test_an_error_inside_the_watch_is_reported_until_a_new_watch_works(api, status):
    pod, api.pod = api.pod, {"message": "Too large resource version"}
    assert "Too large resource version" in status.until(lambda: status.problem)
    api.pod = pod
    status.until(lambda: status.problem is None)


def test_a_wrong_container_is_answered_with_the_right_names(api, container):
    status = watching(api, container, "other")
    assert "one of: vllm" in status.until(lambda: status.problem)
