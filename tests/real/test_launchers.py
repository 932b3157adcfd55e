"""Real vLLM under other front ends than its own, and several servers on one host."""

import json
import os
import signal

import pytest

from tests.real.judging import caught, resolves, stays_quiet
from tests.real.ray import Ray
from tests.real.vllm import (
    FAULT_CODE,
    MODEL,
    Client,
    Vllm,
    extras,
    program,
    switched_on,
    vllm_command,
    vllm_environ,
)
from tests.recordings.recorded import RecordedAgent
from tests.support.private import in_private
from tests.support.programs import Program
from tests.support.waiting import free_port, wait_for

pytestmark = [pytest.mark.launchers, pytest.mark.timeout(1200)]

_EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 2,
    "vocab_size": 50257,
}
_GENERATE = """
import sys, grpc
from smg_grpc_proto import vllm_engine_pb2 as messages, vllm_engine_pb2_grpc as service
greedy = {"max_tokens": 8, "temperature": 0}
request = messages.GenerateRequest(request_id=sys.argv[2], text="Once", sampling_params=greedy)
list(service.VllmEngineStub(grpc.insecure_channel(sys.argv[1])).Generate(request, wait_for_ready=True))
"""


@in_private
def test_of_two_servers_on_a_host_only_the_stuck_one_has_an_incident(tmp_path, cleanup):
    agent = cleanup(RecordedAgent(tmp_path / "agent"))
    servers = [cleanup(Vllm(tmp_path / name, ranks=ranks)) for name, ranks in (("stuck", 2), ("neighbour", 1))]
    stuck, well = (agent.watcher_of(pid=server.wait_until_ready().pid) for server in servers)
    assert [each.reaches("idle")["gaps"] for each in (stuck, well)] == [[], []]
    with servers[1].load(), servers[0].fault("rank1"):
        servers[0].send_and_forget()
        incident = caught(stuck, "engine_stall", rank=1, within=25)
        assert [(each["id"], each["state"]) for each in agent.servers()] == [
            (stuck.id, "stalled"),
            (well.id, "serving"),
        ]
        bundle = b"".join(stuck.dump().values())
    resolves(stuck, incident)
    assert well.incidents() == []
    theirs = [b"/neighbour/", *(b"pid=%d)" % each["pid"] for each in well.status()["processes"])]
    assert b"pid=%d)" % incident["culprit"]["pid"] in bundle
    assert [mark for mark in theirs if mark in bundle] == []


@in_private
def test_a_hang_under_dynamo_is_caught_by_its_metrics_port_in_both_modes(tmp_path, cleanup, watch):
    agent, port, own = cleanup(RecordedAgent(tmp_path / "agent")), free_port(), vllm_environ(tmp_path / "vllm")
    paths = os.pathsep.join(map(str, [FAULT_CODE, FAULT_CODE / "dynamo_on_cpu", extras() / "dynamo"]))
    environ = {**own, "PYTHONPATH": paths, "DYN_TCP_RPC_HOST": "127.0.0.1", "DYN_FILE_KV": str(tmp_path / "kv")}
    python, finding = [program("python"), "-m"], ["--discovery-backend", "file"]
    front = [*python, "dynamo.frontend", *finding, "--http-host", "127.0.0.1", "--http-port", port]
    cleanup(Program(front, tmp_path / "front.log", environ))
    options = vllm_command(None, host=None, middleware=None)[3:]
    command = [*python, "dynamo.vllm", *finding, "--endpoint-types", "completions", "--model", MODEL, *options]
    worker = cleanup(Program(command, tmp_path / "worker.log", {**environ, "DYN_SYSTEM_PORT": "9090"}))
    watchers, client = [agent.watcher_of(pid=worker.pid), watch(worker)], Client(port)

    def answers():
        assert worker.process.poll() is None, worker.output()[-5000:]
        return client.complete().is_success

    wait_for(answers, lambda: f"Dynamo to serve:\n{worker.output()[-3000:]}", 400)
    for watcher in watchers:
        wait_for(lambda watcher=watcher: not watcher.reaches("idle")["gaps"], watcher.status)
        assert watcher.incidents() == []
    with switched_on(tmp_path / "vllm/rank1"):
        client.send_and_forget()
        incident = caught(watchers[0], "engine_stall", rank=1, within=25)
        assert watchers[1].reaches("stalled", seconds=3)["incident"]["culprit"]["rank"] == 1
    resolves(watchers[0], incident)
    assert [each["id"] for each in agent.servers()] == ["host_dynamo.vllm"]


def test_the_rust_front_end_is_asked_for_metrics_and_blamed_when_it_freezes(watched):
    environ = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": str(extras() / "rust/vllm/vllm-rs")}
    server, watchdog = watched(env=environ, middleware=None)
    wait_for(lambda: not watchdog.status()["gaps"], watchdog.status)
    front = server.titled("vllm-rs")
    assert [each["pid"] for each in watchdog.status()["processes"] if each["role"] == "api"] == [front]
    with server.load():
        stays_quiet(watchdog, 12, shows="serving")
        with server.fault("rank1"):
            incident = caught(watchdog, "engine_stall", rank=1, within=25)
    resolves(watchdog, incident)
    os.kill(front, signal.SIGSTOP)
    caught(watchdog, "frontend_stall", pid=front, within=25)


def test_a_hang_behind_grpc_is_caught_and_its_port_is_left_alone(tmp_path, cleanup, watched):
    environ = {"PYTHONPATH": f"{FAULT_CODE}:{extras() / 'grpc'}"}
    server, watchdog = watched("--grpc", env=environ, middleware=None, is_ready=False)

    def ask(name):
        command = [program("python"), "-c", _GENERATE, server.url.removeprefix("http://"), name]
        return cleanup(Program(command, tmp_path / "client.log", environ))

    wait_for(lambda: "gRPC server started" in server.output() or server.process.poll() is not None, "gRPC", 400)
    first = ask("first")
    assert first.process.wait(200) == 0, first.output() + server.output()[-3000:]
    assert (watchdog.reaches("idle")["gaps"], watchdog.incidents()) == ([], [])
    with server.fault("rank1"):
        ask("second")
        caught(watchdog, "engine_stall", rank=1, within=27)  # the client takes a moment to start


@in_private
def test_a_program_that_is_the_first_process_of_its_container_is_found(tmp_path, cleanup):
    faults, agent = tmp_path / "faults", cleanup(RecordedAgent(tmp_path / "agent"))
    command = ["unshare", "--pid", "--fork", "--mount-proc", program("python"), FAULT_CODE / "offline_script.py", MODEL]
    box = cleanup(Program(command, tmp_path / "script.log", vllm_environ(faults)))
    wait_for((faults / "busy").exists, lambda: f"the script to generate:\n{box.output()[-3000:]}", 400)
    watcher = agent.watcher_of(pid=box.descendants()[0].pid, state="serving")
    with switched_on(faults / "rank1"):
        caught(watcher, "engine_stall", rank=1, pid=box.titled("Worker_TP1"), within=25)


def test_with_a_port_for_each_engine_every_front_end_is_asked(tmp_path, watched):
    """vLLM has this mode only for a mixture of experts. On CPU one starts, but cannot take a step."""
    (model := tmp_path / "experts").mkdir()
    (model / "config.json").write_text(json.dumps(_EXPERTS))
    parallel = ("-dp", 2, "-dpl", 2, "-dpm", "--data-parallel-supervisor-port", free_port())
    server, watchdog = watched(
        *parallel, "--load-format", "dummy", "--tokenizer", MODEL, ranks=1, model=model, is_ready=False
    )
    wait_for(lambda: not watchdog.reaches("idle", seconds=400)["gaps"], watchdog.status)
    fronts = [each["pid"] for each in watchdog.status()["processes"] if each["role"] == "api"]
    assert (len(fronts), watchdog.incidents()) == (2, [])
    second = server.titled("APIServer_DP1")
    with server.fault(f"api{second}"):  # only the watchdog's own request can meet it
        caught(watchdog, "frontend_stall", pid=second, within=40)


@in_private
def test_a_hang_in_one_of_two_serve_replicas_is_given_to_that_one(tmp_path, cleanup):
    ray, agent, port = cleanup(Ray(tmp_path)), cleanup(RecordedAgent(tmp_path / "agent")), free_port()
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
    with server.fault("rank0"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_stall", within=25)
    resolves(watchdog, incident)
    assert {each["rank"] for each in watchdog.status()["processes"]} == {None}  # nothing shows which engine is which
