"""Two nodes, and a script with no port."""

import os
import shlex
import signal
import time

import pytest
from psutil import Process

from tests.real.judging import caught, resolves, stays, stays_quiet
from tests.real.vllm import FAULT_CODE, MODEL, Vllm, program, vllm_environ
from tests.support.programs import Program
from tests.support.waiting import free_port, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


def test_the_first_node_judges_both(tmp_path, cleanup, watch):
    """Its sizes are only in --config, and with no log to read, nothing else can give them."""
    (config := tmp_path / "group.yaml").write_text("nnodes: 2\ntensor-parallel-size: 2\n")
    group = ["--config", config, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    peer_address = f"127.0.0.1:{free_port()}"
    first = cleanup(Vllm(tmp_path / "first", *group, "--node-rank", "0", ranks=None))
    impatient = ("--startup-stall-after", "20s", "--log", tmp_path / "nothing.log")
    (tmp_path / "nothing.log").touch()
    leader = watch(first, "--node-name", "first", "--peer", peer_address, *impatient)
    alone = watch(first, *impatient, name="alone")
    wait_for(lambda: "waiting_for_peers" in str(leader.status()), "the rendezvous", 300)
    stays_quiet(leader, 35, only={"starting"})
    assert (alone.incidents(), alone.status()["topology"]["sizes"]["nodes"]) == (
        [],
        {"count": 2, "source": "config file"},
    )
    alone.kill()

    second = cleanup(Vllm(tmp_path / "second", *group, "--node-rank", "1", "--headless", ranks=None))
    peer = watch(second, "--node-name", "second", "--listen", peer_address, name="peer")
    first.wait_until_ready()
    leader.reaches("idle")
    assert leader.incidents() == []
    remote = second.titled("VLLM::Worker_TP1")

    with second.fault("rank1"):
        first.send_and_forget()
        incident = caught(leader, "engine_stall", rank=1, pid=remote, within=25)
        assert incident["culprit"]["host"] == "second"
        assert (
            b"faulty_forward" in leader.dump(f"/incidents/{incident['id']}/dump")[f"stacks/rank1-second-{remote}.txt"]
        )
    resolves(leader, incident)
    assert peer.incidents() == []

    with first.load():
        os.kill(watcher := peer.titled("watcher_main"), signal.SIGSTOP)
        stays_quiet(leader, 25)
        assert "unreachable" in str(leader.status()["gaps"])
        assert leader.get("/dump").elapsed.total_seconds() < 3
        os.kill(watcher, signal.SIGCONT)
        wait_for(lambda: not leader.status()["gaps"], "the peer to be back")

        os.kill(remote, signal.SIGKILL)
        incident = caught(leader, "worker_died", rank=1, pid=remote, within=25)
        stays(leader, incident, 20)
    assert f"stacks/rank1-second-{remote}.txt" in leader.dump()


def test_a_script_with_its_output_discarded_is_quiet_while_busy_and_named_when_stuck(tmp_path, cleanup, watch):
    faults = tmp_path / "faults"
    command = shlex.join(map(str, [program("python"), FAULT_CODE / "offline_script.py", MODEL]))
    script = cleanup(Program(["sh", "-c", f"exec {command} >/dev/null 2>&1"], tmp_path / "log", vllm_environ(faults)))
    watchdog = watch(script)
    wait_for((faults / "busy").exists, "the script to generate", 500)
    stays_quiet(watchdog, 45, shows="serving")
    assert watchdog.incidents() == []
    (faults / "rank1").write_text("sleep")
    incident = caught(watchdog, "engine_stall", rank=1, within=25)
    (faults / "rank1").unlink()
    resolves(watchdog, incident)
    (faults / "done").touch()
    assert script.process.wait(120) == 0
    watchdog.reaches("stopped")
    assert len(watchdog.incidents()) == 1


@pytest.mark.parametrize("first", ["drop", "keep"])
def test_a_script_that_builds_a_second_llm_and_hangs_in_it_is_caught(tmp_path, cleanup, watch, first):
    faults = tmp_path / "faults"
    command = [program("python"), FAULT_CODE / "offline_script.py", MODEL, first]
    script = cleanup(Program(command, tmp_path / "script.log", vllm_environ(faults)))
    watchdogs = watch(script), watch(script, "--log", "/nonexistent", name="without-log")
    wait_for((faults / "busy").exists, "the second LLM to generate", 500)
    for watchdog in watchdogs:
        watchdog.reaches("serving")
        assert watchdog.incidents() == []
    newest = max(
        (each for each in script.descendants() if "Worker_TP1" in str(each.cmdline())), key=Process.create_time
    )
    (faults / "rank1").write_text("sleep")
    since = time.time()
    for watchdog in watchdogs:
        caught(watchdog, "engine_stall", rank=1, pid=newest.pid, within=25, since=since)
