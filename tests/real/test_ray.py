"""Real vLLM on real Ray. Ray probes outside addresses, so it runs with only loopback and no other process."""

import os
import secrets
import subprocess
import sys

import pytest

from tests.real.judging import caught, resolves
from tests.real.vllm import FAULT_CODE, Vllm, extras, program, vllm_environ
from tests.support.programs import Program
from tests.support.waiting import need, need_program

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


def run_again_in_private(request, folder):
    need(os.geteuid() == 0, "needs root, for network and pid namespaces")
    need_program("ip")
    private = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "vllm",
        "-qs",
        "--tb=short",
        f"--basetemp={folder}",
        request.node.nodeid,
    ]
    shell = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    subprocess.run([*private, *shell, *test], env={**os.environ, "IS_PRIVATE": "1"}, check=True)


def test_a_stuck_actor_is_named_and_an_error_in_its_own_file_is_diagnosed(request, tmp_path, cleanup, watch):
    paths = os.pathsep.join(map(str, [FAULT_CODE, FAULT_CODE / "ray_on_cpu", extras()]))
    if not os.environ.get("IS_PRIVATE"):
        return run_again_in_private(request, tmp_path / "in")
    env = {
        **vllm_environ(tmp_path / "vllm"),
        "PYTHONPATH": paths,
        "RAY_ADDRESS": "127.0.0.1:6379",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_LOG_TO_DRIVER": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    head = "start --head --block --node-ip-address 127.0.0.1 --num-cpus 2 --num-gpus 2 --include-dashboard false"
    start = [program("python"), "-m", "ray.scripts.scripts", *head.split(), "--object-store-memory", 200_000_000]
    cleanup(Program(start, tmp_path / "ray.log", {**env, "PYTHONUNBUFFERED": "1"})).printed("Ray runtime started")
    server = cleanup(Vllm(tmp_path / "vllm", "--distributed-executor-backend", "ray", env=env))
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
    return None
