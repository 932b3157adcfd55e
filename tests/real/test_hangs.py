"""Hangs that the server survives, one after another on one server, with default settings."""

import contextlib
import time

import pytest

from tests.real.judging import caught, resolves, stays, stays_quiet
from tests.real.vllm import ILLEGAL_ACCESS, Vllm, stopped
from tests.recordings.recorded import RecordedWatchdog
from tests.support.programs import cli

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hangs")
    with (
        Vllm(folder / "vllm") as server,
        RecordedWatchdog(folder / "watchdog", "--pid", server.pid, title="hangs") as watchdog,
    ):
        watchdog.reaches("starting")
        server.wait_until_ready()
        watchdog.reaches("idle")
        assert watchdog.incidents() == []
        yield server, watchdog


@pytest.mark.short
def test_it_finds_the_processes_their_ranks_the_port_and_the_log(pair):
    server, watchdog = pair
    status = watchdog.status()
    assert [(each["role"], each["rank"], each["pid"]) for each in status["processes"]] == [
        ("api", None, server.pid),
        ("engine", None, server.titled("VLLM::EngineCore")),
        ("worker", 0, server.titled("VLLM::Worker_TP0")),
        ("worker", 1, server.titled("VLLM::Worker_TP1")),
    ]
    assert status["gaps"] == []


@pytest.mark.parametrize(
    ("rank", "order", "is_generating"),
    [
        pytest.param(1, "sleep", False, marks=pytest.mark.short),
        (1, "sleep", True),
        (0, "spin", True),
        (1, "spin", False),
    ],
)
def test_a_stuck_rank_is_named_with_its_frame(pair, rank, order, is_generating):
    server, watchdog = pair
    watchdog.reaches("idle")
    with server.load() if is_generating else contextlib.nullcontext():
        if is_generating:
            watchdog.reaches("serving")
        with server.fault(f"rank{rank}", order):
            server.send_and_forget()
            incident = caught(watchdog, "engine_stall", rank=rank, within=25)
            assert "rank_fault.py" in incident["evidence"][0]["text"]
            files = watchdog.dump()
            assert any(f"stacks/rank{rank}" in name and b"faulty_forward" in data for name, data in files.items())
        resolves(watchdog, incident)
    replayed = cli("diagnose", "--json", watchdog.saved_bundle())
    assert replayed.returncode == 1
    assert incident["id"] in replayed.stdout


def test_requests_that_arrive_and_are_cancelled_do_not_hide_a_hang(pair):
    server, watchdog = pair
    watchdog.reaches("idle")
    with server.fault("rank1"), server.load(clients=5, timeout=0.95):
        incident = caught(watchdog, "engine_stall", rank=1, within=25)
        stays(watchdog, incident, 128)
    resolves(watchdog, incident)


@pytest.mark.parametrize("is_generating", [False, True])
@pytest.mark.parametrize(("title", "rank"), [("VLLM::Worker_TP1", 1), ("VLLM::EngineCore", None)])
def test_a_stopped_process_is_named(pair, title, rank, is_generating):
    server, watchdog = pair
    pid = server.titled(title)
    with server.load() if is_generating else contextlib.nullcontext():
        watchdog.reaches("serving" if is_generating else "idle")
        with stopped(pid):
            incident = caught(watchdog, "engine_stall", rank=rank, pid=pid, within=5)
            stays(watchdog, incident, 25 if is_generating else 2)
        resolves(watchdog, incident)
        stays_quiet(watchdog, 3)


def test_a_blocked_event_loop_is_a_frontend_stall(pair):
    server, watchdog = pair
    with server.fault("api"):
        server.send_and_forget()
        incident = caught(watchdog, "frontend_stall", pid=server.pid, within=25)
        assert "hold_the_loop" in incident["summary"]
    resolves(watchdog, incident)


def test_a_blocked_output_thread_is_named(pair):
    server, watchdog = pair
    watchdog.reaches("idle")
    with server.fault("output_block"):
        server.send_and_forget()
        incident = caught(
            watchdog, "engine_stall", pid=server.titled("VLLM::EngineCore"), within=25, stage="output_thread"
        )
    resolves(watchdog, incident)


def test_a_fatal_line_is_an_incident_until_the_server_serves_again(pair):
    server, watchdog = pair
    watchdog.reaches("idle")
    since = time.time()
    with server.log.open("a") as log:
        log.write(ILLEGAL_ACCESS)
    incident = caught(watchdog, "illegal_memory_access", rank=1, within=5, since=since)
    stays(watchdog, incident, 8)
    server.complete().raise_for_status()
    resolves(watchdog, incident)


def test_saturation_and_idleness_are_no_incident(pair):
    server, watchdog = pair
    with server.load(clients=40, tokens=40):
        stays_quiet(watchdog, 40, shows="serving")
    watchdog.reaches("idle", seconds=120)
    stays_quiet(watchdog, 5)
    probes = server.output().count('"GET /')
    stays_quiet(watchdog, 60, only={"idle"})
    assert server.output().count('"GET /') - probes <= 6


@pytest.mark.short
def test_a_clean_shutdown_under_load_is_no_incident(pair):
    server, watchdog = pair
    before = watchdog.incident_ids()
    with server.load(tokens=20, timeout=15):  # vLLM leaves them unanswered, and waits for the client to give up
        watchdog.reaches("serving")
        server.process.terminate()
        server.process.wait(120)
    watchdog.reaches("stopped")
    stays_quiet(watchdog, 4, only={"stopped"})
    assert watchdog.incident_ids() == before
