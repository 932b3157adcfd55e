"""Real vLLM on real Ray."""

import pytest

from tests.real.judging import caught, resolves, stays_quiet
from tests.real.ray import Ray
from tests.real.vllm import FAULT_CODE, MODEL, Client, Vllm, program, switched_on
from tests.support.node import NodeAgent
from tests.support.private import in_private
from tests.support.programs import Program
from tests.support.waiting import free_port, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


@in_private
def test_a_stuck_actor_is_named_and_an_error_in_its_own_file_is_diagnosed(tmp_path, cleanup, watch):
    ray = cleanup(Ray(tmp_path))
    server = cleanup(Vllm(tmp_path / "vllm", "--distributed-executor-backend", "ray", env=ray.environ))
    watchdog = watch(server)
    server.wait_until_ready()
    workers = [each for each in watchdog.reaches("idle")["processes"] if each["role"] == "worker"]
    assert [each["rank"] for each in workers] == [0, 1]
    assert not {each["pid"] for each in workers} & {each.pid for each in server.descendants()}
    assert watchdog.incidents() == []

    with server.fault("rank1"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_stall", rank=1, pid=workers[1]["pid"], within=25)
    resolves(watchdog, incident)

    watchdog.reaches("idle")
    with server.fault("rank1", "raise"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_exception", rank=1, within=5)
    assert "/logs/worker-" in incident["evidence"][0]["file"]
    assert "told this rank to fail" not in server.output()


@in_private
def test_a_hang_in_one_of_two_serve_replicas_is_given_to_that_one(tmp_path, cleanup):
    ray, agent, port = cleanup(Ray(tmp_path)), cleanup(NodeAgent(tmp_path / "agent")), free_port()
    command = [program("python"), FAULT_CODE / "serve_app.py", MODEL, port]
    app, client = cleanup(Program(command, tmp_path / "app.log", ray.environ)), Client(port)
    wait_for(lambda: "replicas are ready" in app.output() or app.process.poll() is not None, "the replicas", 400)
    assert app.process.poll() is None, app.output()[-5000:]
    pids = set()
    wait_for(lambda: pids.add(client.complete().json()["pid"]) or len(pids) == 2, "an answer from each replica", 300)
    stuck, well = (agent.watcher_of(pid=pid) for pid in sorted(pids))
    assert [each.reaches("idle")["incident"] for each in (stuck, well)] == [None, None]
    assert sorted(each["id"] for each in agent.servers()) == ["host_default-Replica", "host_default-Replica-2"]

    [rank] = [each["pid"] for each in stuck.status()["processes"] if each["rank"] == 0]
    with switched_on(tmp_path / f"vllm/{min(pids)}/rank0"):
        with client.load():
            incident = caught(stuck, "engine_stall", rank=0, pid=rank, within=25)
        assert "suspect" not in stays_quiet(well, 2)
    resolves(stuck, incident)
    assert well.incidents() == []


@in_private
def test_a_hang_from_idle_in_a_data_parallel_actor_is_caught(tmp_path, cleanup, watch):
    ray = cleanup(Ray(tmp_path))
    options = ("--data-parallel-size", 2, "--data-parallel-backend", "ray", "--data-parallel-address", "127.0.0.1")
    server = cleanup(Vllm(tmp_path / "vllm", *options, "--api-server-count", 1, ranks=1, env=ray.environ))
    watchdog = watch(server)
    server.wait_until_ready()
    engines = [each["pid"] for each in watchdog.reaches("idle")["processes"] if each["role"] == "engine"]
    assert (len(engines), watchdog.incidents()) == (2, [])
    print(watchdog.status())
    with server.fault("rank0"):
        server.send_and_forget()
        incident = watchdog.reaches("stalled", seconds=200)["incident"]
        print(incident)
    resolves(watchdog, incident)
