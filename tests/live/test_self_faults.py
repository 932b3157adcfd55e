"""Faults against the watchdog itself. Through each, it answers, raises no alarm, and leaves the server serving."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.programs import bundle_files
from tests.support.waiting import need, wait_for
from vllm_watchdog.server.serve import MAX_CONNECTIONS

QUICK = ("--stall-after", "6s")


def assert_all_is_well(watchdog, server):
    def tokens():
        return httpx.get(f"{server.url}/metrics", trust_env=False).text.split()[1]

    before = tokens()
    wait_for(lambda: tokens() != before, "the server to generate")
    watchdog.reaches("serving")
    assert watchdog.get("/healthz").is_success
    assert watchdog.metric("incidents_total") == 0


def problem(watchdog, source):
    return wait_for(
        lambda: [each["problem"] for each in watchdog.status()["gaps"] if each["source"] == source], source
    )[0]


@pytest.fixture
def busy(server):
    server.generate()
    return server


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
    watchdog = watch(busy, *QUICK, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    wait_for(lambda: words in problem(watchdog, "stacks"), words)
    assert watchdog.metric("collector_up", collector="stacks") == 0
    manifest = json.loads(watchdog.dump()["manifest.json"])
    assert next(each for each in manifest["collectors"] if each["collector"] == "stacks")["problem"]
    assert_all_is_well(watchdog, busy)


def test_without_the_right_to_trace_it_says_so_and_still_catches_a_stall(busy, watch):
    need(os.geteuid() == 0 and shutil.which("setpriv"), "needs root and setpriv, to drop a right that the server keeps")
    watchdog = watch(busy, *QUICK, "--url", busy.url, prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    assert "SYS_PTRACE" in problem(watchdog, "stacks")
    assert_all_is_well(watchdog, busy)
    (busy.faults / "rank1").touch()
    incident = watchdog.reaches("stalled")["incident"]
    assert (incident["kind"], incident["culprit"]) == ("engine_stall", None)


def test_a_frozen_watchdog_raises_no_alarm_when_it_thaws(busy, watch):
    watchdog = watch(busy, *QUICK)
    watchdog.reaches("serving")
    os.kill(watcher := watchdog.titled("watcher_main"), signal.SIGSTOP)
    time.sleep(8)
    os.kill(watcher, signal.SIGCONT)
    thawed_at = time.time()
    wait_for(lambda: watchdog.metric("loop_timestamp_seconds") > thawed_at + 2, "a few turns")
    assert_all_is_well(watchdog, busy)


def test_a_flood_is_skipped_and_the_bundle_says_so(busy, watch):
    watchdog = watch(busy)
    watchdog.reaches("serving")
    os.kill(watcher := watchdog.titled("watcher_main"), signal.SIGSTOP)
    with busy.log.open("ab") as log:
        log.write(b"host:1:2 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x7f recvbuff 0x7f count 4096\n" * 500_000)
    os.kill(watcher, signal.SIGCONT)
    wait_for(lambda: watchdog.metric("log_skipped_bytes_total") > 30e6, "the skip")
    assert json.loads(watchdog.dump()["manifest.json"])["skipped_log_bytes"] > 30e6
    assert_all_is_well(watchdog, busy)


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_with_a_state_folder_that_takes_nothing_dump_and_the_list_still_answer(tmp_path, server, watch, fault):
    need(os.geteuid() == 0 and subprocess.run(["unshare", "-m", "true"]).returncode == 0, "needs a mount namespace")
    (state := tmp_path / "watchdog/state").mkdir(parents=True)
    own_mount = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size=4k tmpfs {state} && exec "$@"', "sh"]
    watchdog = watch(server, prefix=own_mount)
    spoil = {"full": f"head -c 4096 /dev/zero >{state}/filler", "read-only": f"mount -o remount,ro {state}"}[fault]
    subprocess.run(["nsenter", "-m", "-t", str(watchdog.pid), "sh", "-c", spoil], check=True)
    os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGSTOP)
    assert "cannot be saved" in problem(watchdog, "store")
    assert json.loads(watchdog.dump()["verdict.json"])["state"] == "stalled"
    assert len(watchdog.incidents()) == 1


def test_a_hundred_dumps_at_once_share_one_capture(busy, watch):
    watchdog = watch(busy)
    watchdog.reaches("serving")
    address = httpx.URL(watchdog.url)
    os.kill(watcher := watchdog.titled("watcher_main"), signal.SIGSTOP)  # so that they truly arrive together
    clients = [socket.create_connection((address.host, address.port), 60) for _ in range(100)]
    for client in clients:
        client.sendall(b"GET /dump HTTP/1.0\r\nHost: localhost\r\n\r\n")
    os.kill(watcher, signal.SIGCONT)

    def download(client):
        with client, client.makefile("rb") as answer:
            return answer.read().partition(b"\r\n\r\n")[2]

    with ThreadPoolExecutor(100) as pool:
        [bundle] = set(pool.map(download, clients))
    assert "verdict.json" in bundle_files(bundle)
    assert_all_is_well(watchdog, busy)


def test_clients_that_never_speak_neither_pile_up_nor_shut_out_a_scrape(busy, watch, cleanup):
    watchdog = watch(busy)
    watchdog.reaches("serving")
    address = httpx.URL(watchdog.url)
    for _ in range(MAX_CONNECTIONS + 200):
        cleanup(socket.create_connection((address.host, address.port), 60))
    wait_for(lambda: httpx.get(f"{watchdog.url}/metrics", trust_env=False).is_success, "a scrape")
    assert psutil.Process(watchdog.titled("watcher_main")).num_fds() < MAX_CONNECTIONS + 50
