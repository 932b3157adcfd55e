"""py-spy, the process table and vLLM's port misbehave."""

import json
import os
import shlex
import shutil

import pytest

from tests.self_faults.vigil import LONGER_THAN_A_STALL, OPTIONS, answering, assert_serving, problem, turns, undisturbed
from tests.support import ports
from tests.support.programs import Watchdog, stand_in_command
from tests.support.waiting import need, need_namespace, wait_for


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exec sleep 60", "did not finish"),
        ("kill -SEGV $$", "ended with status -11"),
        ("echo garbage", "other than a dump"),
        ("exec yes", "printed more than"),
        ("echo 'Permission Denied' >&2; exit 1", "SYS_PTRACE"),
    ],
)
def test_a_broken_py_spy_is_a_gauge_a_gap_and_a_line_in_the_manifest(tmp_path, busy, watch, script, words):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "py-spy").chmod(0o755)
    watchdog = watch(busy, *OPTIONS, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with undisturbed(watchdog, busy):
        wait_for(lambda: words in problem(watchdog, "stacks"), words)
        assert watchdog.metric("collector_up", collector="stacks") == 0
        manifest = json.loads(watchdog.dump()["manifest.json"])
        assert next(each for each in manifest["collectors"] if each["collector"] == "stacks")["problem"]


def test_without_the_right_to_trace_it_says_so_and_still_catches_a_stall(busy, watch):
    need(os.geteuid() == 0 and shutil.which("setpriv"), "needs root and setpriv, to drop a right that the server keeps")
    watchdog = watch(busy, *OPTIONS, "--url", busy.url, prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    with undisturbed(watchdog, busy):
        assert "SYS_PTRACE" in problem(watchdog, "stacks")
    (busy.faults / "rank1").touch()
    incident = watchdog.reaches("stalled")["incident"]
    assert (incident["kind"], incident["culprit"]) == ("engine_stall", None)


def test_a_stopped_stranger_with_the_servers_old_pid_is_not_the_server(tmp_path, cleanup):
    need_namespace("--pid", "--fork", "--mount-proc")
    server = shlex.join(map(str, stand_in_command(tmp_path / "server")))
    script = f"""
        {server} >{tmp_path}/server.log 2>&1 & pid=$!
        "$@" --pid $pid &
        until [ -e {tmp_path}/go ]; do sleep 0.1; done
        kill $pid; wait $pid
        until [ $! = $pid ]; do echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid; sleep 600 & done
        kill -STOP $pid; echo reused; wait"""
    own_pids = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh"]
    watchdog = cleanup(Watchdog(tmp_path / "watchdog", *OPTIONS, prefix=own_pids))
    watchdog.reaches("idle")
    with answering(watchdog):
        (tmp_path / "go").touch()
        watchdog.printed("reused")
        turns(watchdog, LONGER_THAN_A_STALL)
    assert {each["activity"] for each in watchdog.reaches("stopped")["processes"]} == {"dead"}
    assert watchdog.incidents() == []


@pytest.mark.parametrize("answer", [ports.silence, ports.trickle, ports.endless, ports.garbage])
def test_a_bad_port_is_a_gap_and_no_stall(busy, watch, cleanup, answer):
    host, port = cleanup(ports.serving(answer))
    watchdog = watch(busy, *OPTIONS, "--url", f"http://{host}:{port}")
    with answering(watchdog):
        turns(watchdog, LONGER_THAN_A_STALL + 2)
        wait_for(lambda: watchdog.metric("collector_up", collector="metrics") == 0, "the gauge")
    assert_serving(busy)
    assert watchdog.incidents() == []
