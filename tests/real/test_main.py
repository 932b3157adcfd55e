"""The main job with default settings, in each way of running the watchdog."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.real.judging import caught, resolves, stays_quiet
from tests.real.vllm import Client, Vllm, switched_on, vllm_command, vllm_environ
from tests.recordings.recorded import RecordedAgent, RecordedWatchdog
from tests.recordings.truth import Fault
from tests.support.private import in_private
from tests.support.programs import bundle_files
from tests.support.waiting import free_port, need_program

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def curl_dump(watchdog, folder):
    need_program("curl")
    folder.mkdir()
    subprocess.run(
        ["curl", "--noproxy", "*", "-fsS", "-OJ", f"{watchdog.url}/dump"], cwd=folder, check=True, timeout=60
    )
    [bundle] = folder.glob("*.tar.gz")
    return bundle_files(bundle.read_bytes())


def check_main_job(watchdog, client, family, folder):
    """`family` is the program that has the server's processes below it."""
    watchdog.reaches("idle", seconds=400)
    client.complete().raise_for_status()
    stays_quiet(watchdog, 5)
    pid = family.titled("VLLM::Worker_TP1")
    with switched_on(folder / "vllm/rank1"):
        client.send_and_forget()
        incident = caught(watchdog, "engine_stall", rank=1, pid=pid, within=25)
        asked_at = time.monotonic()
        files = curl_dump(watchdog, folder / "stuck")
        assert time.monotonic() - asked_at < 3
    assert json.loads(files["verdict.json"])["incident"]["id"] == incident["id"]
    assert any("stacks/rank1" in name and b"faulty_forward" in data for name, data in files.items())
    resolves(watchdog, incident)

    watchdog.reaches("idle")
    since = time.time()
    os.kill(pid, signal.SIGKILL)
    return since, pid


def check_death(watchdog, since, pid, folder):
    incident = caught(watchdog, "worker_died", rank=1, pid=pid, within=4, since=since)
    assert json.loads(curl_dump(watchdog, folder / "dead")["verdict.json"])["incident"]["id"] == incident["id"]


def test_under_watch(tmp_path, cleanup, watch):
    server = cleanup(Vllm(tmp_path / "vllm"))
    watchdog = watch(server, title="main-watch")
    check_death(watchdog, *check_main_job(watchdog, server, server, tmp_path), tmp_path)


@in_private
def test_under_node(tmp_path, cleanup):
    agent = cleanup(RecordedAgent(tmp_path / "agent", title="main-node"))
    server = cleanup(Vllm(tmp_path / "vllm"))
    watchdog = agent.watcher_of(pid=server.pid)
    check_death(watchdog, *check_main_job(watchdog, server, server, tmp_path), tmp_path)


def test_under_run(tmp_path, cleanup):
    """`run` exits with its server, so the death's bundle is in the state folder."""
    port, environ = free_port(), vllm_environ(tmp_path / "vllm")
    run = cleanup(RecordedWatchdog(tmp_path / "run", command=vllm_command(port), env=environ, title="main-run"))
    since, pid = check_main_job(run, Client(port), run, tmp_path)
    assert run.process.wait(120) != 0
    expected = {"kind": "worker_died", "rank": 1, "pid": pid}
    run.truth.faults.append(Fault(since, 4, expected, lasts_until=time.time()))
    seconds = run.seconds_until(expected, since)
    print(f"\n  {expected} in {seconds:.1f} s")
    assert seconds <= 4
    saved = [json.loads(bundle_files(path.read_bytes())["verdict.json"]) for path in run.state_dir.rglob("*.tar.gz")]
    assert sorted(each["incident"]["kind"] for each in saved) == ["engine_stall", "worker_died"]
