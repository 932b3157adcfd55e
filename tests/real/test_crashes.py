import json
import os
import signal

import psutil
import pytest

from tests.real.judging import caught, stays, stays_quiet
from tests.real.vllm import Client, vllm_command, vllm_environ
from tests.support.programs import Watchdog
from tests.support.waiting import free_port, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    ("number", "kind", "rank", "has_log"),
    [
        (signal.SIGKILL, "worker_died", 1, True),
        (signal.SIGABRT, "native_crash", 0, True),
        (signal.SIGKILL, "worker_died", 0, False),
    ],
)
def test_a_dead_worker_is_named_and_its_evidence_outlives_the_server(watched, number, kind, rank, has_log):
    server, watchdog = watched(watch_options=() if has_log else ("--log", "/nonexistent"))
    pid = server.titled(f"VLLM::Worker_TP{rank}")
    with server.load(timeout=30):
        watchdog.reaches("serving")
        os.kill(pid, number)
        incident = caught(watchdog, kind, rank=rank, pid=pid, within=5)
        server.process.wait(120)
    stays(watchdog, incident, 5)
    files = watchdog.dump()
    assert json.loads(files["verdict.json"])["state"] == "crashed"
    assert any(f"stacks/rank{rank}" in name and b"worker_busy_loop" in data for name, data in files.items())


def test_a_clean_shutdown_is_no_incident_even_with_no_log(watched):
    server, watchdog = watched(watch_options=("--log", "/nonexistent"))
    server.process.terminate()
    server.process.wait(120)
    watchdog.reaches("stopped")
    stays_quiet(watchdog, 4)
    assert watchdog.incidents() == []


def test_a_rank_that_raises_is_named_although_it_looks_idle(watched):
    server, watchdog = watched()
    with server.fault("rank1", "raise"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_exception", rank=1, within=5)
    stays(watchdog, incident, 30)


@pytest.mark.short
def test_run_reports_a_crash_that_vllm_exits_0_from(tmp_path, cleanup):
    port = free_port()
    run = cleanup(Watchdog(tmp_path / "run", command=vllm_command(port), env=vllm_environ(tmp_path / "faults")))
    run.reaches("idle", seconds=400)
    Client(port).complete().raise_for_status()
    family = run.descendants()
    os.kill(run.titled("VLLM::Worker_TP1"), signal.SIGKILL)
    assert run.process.wait(120) != 0
    wait_for(lambda: not any(map(psutil.Process.is_running, family)), "every process to go")
    [record] = (json.loads(path.read_text()) for path in run.state_dir.glob("incidents/*.json"))
    assert (record["incident"]["kind"], record["incident"]["culprit"]["rank"]) == ("worker_died", 1)
