"""The state folder takes nothing, or clients crowd the port."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.self_faults.vigil import IS_REAL_TIME, answering, frozen, problem, undisturbed
from tests.support.programs import bundle_files
from tests.support.waiting import need_namespace
from vllm_watchdog.http.serve import MAX_CONNECTIONS

ASK_FOR_A_DUMP = b"GET /dump HTTP/1.0\r\nHost: localhost\r\n\r\n"


def connect(watchdog, request):
    address = httpx.URL(watchdog.url)
    client = socket.create_connection((address.host, address.port), 60)
    client.sendall(request)
    return client


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_with_a_state_folder_that_takes_nothing_dump_and_the_list_still_answer(tmp_path, server, watch, fault):
    need_namespace("--mount")
    (state := tmp_path / "watchdog/state").mkdir(parents=True)
    own_mount = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size=4k tmpfs {state} && exec "$@"', "sh"]
    watchdog = watch(server, prefix=own_mount)
    spoil = {"full": f"head -c 4096 /dev/zero >{state}/filler", "read-only": f"mount -o remount,ro {state}"}[fault]
    subprocess.run(["nsenter", "-m", "-t", str(watchdog.pid), "sh", "-c", spoil], check=True)
    with answering(watchdog):
        os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGSTOP)
        assert "cannot be saved" in problem(watchdog, "store")
        assert json.loads(watchdog.dump()["verdict.json"])["state"] == "stalled"
    assert len(watchdog.incidents()) == 1


def test_a_hundred_dumps_at_once_share_one_capture(busy, watch):
    def download(client):
        with client, client.makefile("rb") as answer:
            return answer.read().partition(b"\r\n\r\n")[2]

    watchdog = watch(busy)
    watchdog.reaches("serving")
    with frozen(watchdog):  # so that they truly arrive together
        clients = [connect(watchdog, ASK_FOR_A_DUMP) for _ in range(100)]
    with undisturbed(watchdog, busy, seconds=0), ThreadPoolExecutor(100) as pool:
        [bundle] = set(pool.map(download, clients))
    assert "verdict.json" in bundle_files(bundle)


@pytest.mark.parametrize("request_", [b"", ASK_FOR_A_DUMP], ids=["never speak", "never read"])
def test_slow_clients_neither_pile_up_nor_shut_out_a_scrape(busy, watch, cleanup, request_):
    with busy.log.open("a") as log:  # for a bundle that does not compress
        log.writelines(f"INFO {random.Random(line).randbytes(60).hex()}\n" for line in range(3000))
    watchdog = watch(busy)
    watchdog.reaches("serving")
    watcher = psutil.Process(watchdog.titled("watcher_main"))
    before = watcher.memory_info().rss
    with undisturbed(watchdog, busy):
        for count in range(MAX_CONNECTIONS + 200):
            cleanup(connect(watchdog, request_))
            if count % 50 == 0:  # a starved watcher would take them all at once, and a scrape would be the oldest
                watchdog.get("/healthz", headers={"Connection": "close"}).raise_for_status()
            time.sleep(0.05 if IS_REAL_TIME else 0)  # so that they get many captures, not one
    assert watcher.num_fds() < MAX_CONNECTIONS + 50
    print(f"memory grew: {(watcher.memory_info().rss - before) >> 20} MiB")
