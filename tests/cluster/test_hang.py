"""One install and one hang of rank 1, named within 25 seconds and seen from every side."""

import base64
import json
import subprocess
from types import SimpleNamespace

import pytest

from tests.cluster.pods import SIDECAR, install
from tests.cluster.prometheus import firing_alerts
from tests.cluster.servers import chosen_server, image
from tests.real.judging import caught
from tests.support.programs import bundle_files

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

_ASK = """
import sys, httpx
base, token = sys.argv[1:]
for path, headers in ("/metrics", {}), ("/dump", {}), ("/dump", {"Authorization": f"Bearer {token}"}):
    print(httpx.get(base + path, headers=headers, timeout=30).status_code)
"""


@pytest.fixture(scope="module")
def hung(new_namespace):
    with (
        new_namespace() as namespace,
        install(namespace, chosen_server(), "cluster-hang", token={"create": True}) as pod,
    ):
        token = base64.b64decode(namespace.get("secret", "vllm-watchdog")["data"]["token"]).decode()
        pod.headers = {"Authorization": f"Bearer {token}"}
        before = pod.reaches("idle")
        assert pod.incidents() == []
        began = pod.hang()
        incident = caught(pod, "engine_stall", rank=1, within=25, since=began)
        yield SimpleNamespace(pod=pod, token=token, before=before, incident=incident)


def test_the_chart_gives_the_sidecar_every_source(hung):
    assert hung.before["gaps"] == []


def test_the_incident_is_an_event_on_the_pod_and_one_json_line(hung):
    assert "Rank 1" in hung.pod.shows_event("VllmStalled")
    lines = [json.loads(line) for line in hung.pod.output().splitlines() if line.startswith("{")]
    assert [line["id"] for line in lines] == [hung.incident["id"]]


def test_curl_gets_the_bundle_through_a_forwarded_port(hung, tmp_path):
    command = ["curl", "--noproxy", "*", "-fsS", "-OJ", "-H", f"Authorization: Bearer {hung.token}"]
    subprocess.run([*command, f"{hung.pod.url}/dump"], cwd=tmp_path, check=True, timeout=60)
    [bundle] = tmp_path.glob("*.tar.gz")
    files = bundle_files(bundle.read_bytes())
    assert json.loads(files["verdict.json"])["incident"]["id"] == hung.incident["id"]
    assert any(b"forward" in data for name, data in files.items() if name.startswith("stacks/"))
    assert any(b"APIServer" in data for name, data in files.items() if name.startswith("logs/"))


def test_another_pod_gets_metrics_but_needs_the_token_for_a_dump(hung):
    namespace, address = hung.pod.namespace, f"http://{hung.pod.state()['podIP']}:20411"
    options = ["--image={repository}:{tag}".format(**image()), "--restart=Never", "--command"]
    namespace.kubectl("run", "other", *options, "--", "/opt/vllm-watchdog/bin/python", "-c", _ASK, address, hung.token)
    namespace.kubectl("wait", "pod/other", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s")
    assert namespace.kubectl("logs", "other").split() == ["200", "401", "200"]


def test_prometheus_scrapes_it_and_the_stall_alert_fires(hung, tmp_path):
    [alert] = firing_alerts(hung.pod, tmp_path)
    assert alert["labels"]["alertname"] == "VllmStalled"
    assert alert["annotations"]["summary"].endswith("is stalled: engine_stall, rank 1.")


def test_doctor_and_status_work_in_the_sidecar_with_no_options(hung):
    assert "Rank 1" in hung.pod.shell("vllm-watchdog status || true", SIDECAR)
    assert "--pod" not in hung.pod.shell("vllm-watchdog doctor", SIDECAR)


def test_only_the_sidecar_has_the_service_accounts_token(hung):
    script = "ls /var/run/secrets/kubernetes.io/serviceaccount 2>/dev/null || true"
    assert hung.pod.shell(script) == ""
    assert "token" in hung.pod.shell(script, SIDECAR)


def test_an_incident_and_its_dumps_use_under_half_of_the_memory_limit(hung):
    for _ in range(3):
        hung.pod.dump()
    script = "cd /sys/fs/cgroup; cat memory.peak 2>/dev/null || cat memory/memory.max_usage_in_bytes"
    peak = int(hung.pod.shell(script, SIDECAR)) >> 20
    print(f"peak {peak} MiB")
    assert peak < 512 / 2
