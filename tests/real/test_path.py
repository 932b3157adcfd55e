"""Outages outside the model, with default settings, on two ranks and in the single-GPU shape."""

import contextlib
import time

import httpx
import pytest

from tests.real.judging import caught, resolves, stays, stays_quiet
from tests.real.vllm import A_GRAMMAR, SHAPES, Vllm
from tests.recordings.recorded import RecordedWatchdog
from tests.support.programs import bundle_files, cli
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

SLOW = 30  # --startup-stall-after, once the server is up


@pytest.fixture(scope="module", params=SHAPES)
def pair(request, tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("path"), SHAPES[request.param]
    with Vllm(folder / "vllm", ranks=shape["ranks"], env={**shape["env"], "VLLM_SERVER_DEV_MODE": "1"}) as server:
        server.wait_until_ready().complete(**A_GRAMMAR).raise_for_status()
        with RecordedWatchdog(
            folder / "watchdog", "--pid", server.pid, "--startup-stall-after", SLOW, title=f"path-{shape['ranks']}"
        ) as watchdog:
            yield server, watchdog


@pytest.fixture
def idle(pair):
    pair[1].reaches("idle")
    return pair


def one_look(server, folder):
    result = cli("dump", "--pid", server.pid, "--output", folder)
    return bundle_files(next(folder.glob("*.tar.gz")).read_bytes()) if result.returncode == 0 else result.stderr


def process_of(stage, server):
    return server.pid if stage in ("tokenizer", "output_handler") else server.titled("VLLM::EngineCore")


@pytest.mark.parametrize(
    ("fault", "kind", "stage", "timeout", "is_generating"),
    [
        ("input_block", "engine_stall", "input_thread", 5, False),
        ("output_block", "engine_stall", "output_thread", 5, True),
        ("handler_block", "frontend_stall", "output_handler", 5, False),
        ("handler_block", "frontend_stall", "output_handler", 300, True),
        ("tokenizer", "frontend_stall", "tokenizer", 300, False),
    ],
)
def test_a_blocked_stage_is_named(idle, tmp_path, fault, kind, stage, timeout, is_generating):
    server, watchdog = idle
    with contextlib.ExitStack() as clients:
        if is_generating:
            clients.enter_context(server.load(clients=2, tokens=20, timeout=timeout))
            watchdog.reaches("serving")
            server.wait_for_a_request_to_begin()  # or the fault may fall between two
        with server.fault(fault):
            clients.enter_context(server.load(clients=not is_generating, tokens=8, timeout=timeout))
            incident = caught(watchdog, kind, pid=process_of(stage, server), within=30, stage=stage)
            assert stage.replace("_", " ") in incident["summary"]
            assert server.http.get("/health").is_success
            if stage != "output_handler":  # which is a task, and so in no stack
                assert "held_by_the_test" in incident["summary"]
                assert "held_by_the_test" in watchdog.get("/report").text.partition("## Stacks")[2]
                assert b'"state": "suspect"' in one_look(server, tmp_path)["verdict.json"]
        resolves(watchdog, incident)


def test_an_output_handler_that_blocks_between_two_short_requests_is_named_by_the_next(idle):
    server, watchdog = idle
    server.complete().raise_for_status()
    with server.fault("handler_block"):
        server.send_and_forget()
        time.sleep(8)  # the clients' pause, in which that request ends
        server.send_and_forget()
        incident = caught(watchdog, "frontend_stall", pid=server.pid, within=30, stage="output_handler")
    resolves(watchdog, incident)


def test_a_stuck_scheduler_is_named_and_one_look_at_it_is_suspect(idle, tmp_path):
    server, watchdog = idle
    with server.fault("scheduler"):
        since = time.time()
        server.send_and_forget()
        assert b'"state": "suspect"' in one_look(server, tmp_path)["verdict.json"]
        rank = next(each["rank"] for each in watchdog.status()["processes"] if each["role"] == "engine")
        incident = caught(
            watchdog,
            "engine_stall",
            rank=rank,
            pid=server.titled("VLLM::EngineCore"),
            within=25,
            since=since,
            stage="scheduler",
        )
    resolves(watchdog, incident)


@pytest.mark.parametrize(("fault", "options"), [("no_blocks", {}), ("grammar", A_GRAMMAR)])
def test_requests_that_wait_while_the_engine_turns_are_a_stall(idle, fault, options):
    server, watchdog = idle
    with server.fault(fault):
        server.send_and_forget(**options)
        incident = caught(watchdog, "engine_stall", within=SLOW + 8, stage="scheduler")
        assert ("held_by_the_test" in incident["summary"]) is (fault == "grammar")
    resolves(watchdog, incident)


def test_requests_that_wait_while_the_engine_sleeps_on_its_queue_are_a_stall(idle):
    server, watchdog = idle
    with server.fault("no_blocks"):
        server.send_and_forget()
        wait_for(
            lambda: 'num_requests_waiting{engine="0",model_name="m"} 1' in server.http.get("/metrics").text, "a request"
        )
        with server.fault("no_work"):
            incident = caught(watchdog, "engine_stall", pid=server.titled("VLLM::EngineCore"), within=SLOW + 8)
            assert "_process_input_queue" in incident["summary"]
    server.complete().raise_for_status()
    resolves(watchdog, incident)


def test_a_failed_call_and_one_slow_grammar_among_flowing_requests_are_no_incident(idle):
    server, watchdog = idle
    for method in ("fail", "no_such_method"):
        with contextlib.suppress(httpx.TransportError):  # vLLM drops the connection after such an answer
            assert server.http.post("/collective_rpc", json={"method": method}).is_server_error
    assert "the test told this call to fail" in server.output()
    stays_quiet(watchdog, 8)
    assert watchdog.status()["state"] == "idle"
    with server.fault("grammar"), server.load(tokens=20):
        server.send_and_forget(**A_GRAMMAR)
        stays_quiet(watchdog, SLOW + 5, shows="serving")


def test_a_dead_input_thread_stays_an_incident_though_a_request_still_generates(idle):
    """It leaves the server broken, so it comes last."""
    server, watchdog = idle
    server.send_and_forget(tokens=300)
    watchdog.reaches("serving")
    with server.fault("input_die"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_exception", pid=server.titled("VLLM::EngineCore"), within=25)
    assert (incident["stage"], "ValueError" in incident["summary"]) == ("input_thread", True)
    wait_for(lambda: not server.generation()[0].running, "the last request to end", 120)
    stays(watchdog, incident, 10)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_dead_output_thread_stays_an_incident(watched, shape):
    server, watchdog = watched(**shape)
    server.send_and_forget(tokens=200)
    watchdog.reaches("serving")
    with server.fault("output_die"):
        incident = caught(
            watchdog, "engine_exception", pid=server.titled("VLLM::EngineCore"), within=25, stage="output_thread"
        )
    stays(watchdog, incident, 25)


def test_one_blocked_front_end_of_two_is_named(watched):
    server, watchdog = watched("--api-server-count", "2")
    pid = server.titled("VLLM::APIServer_1")

    def is_blocked():
        with contextlib.suppress(httpx.TimeoutException):  # a new connection may reach either
            httpx.get(f"{server.url}/v1/models", timeout=1, trust_env=False)
            return False
        return True

    with server.fault(f"api{pid}"):
        wait_for(is_blocked, "a request to reach that front end")
        incident = caught(watchdog, "frontend_stall", pid=pid, within=29)
        stays(watchdog, incident, 12)
    resolves(watchdog, incident)
