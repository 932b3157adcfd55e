"""Records what a release stores, from faults in real vLLM. Usage: python -m tests.releases.record FOLDER

Run it once for each new format, as root. It runs in namespaces of its own, so that no address is recorded.
Each situation gives a state folder. Most also give `later.tar.gz`: a dump from when the fault is over a minute old.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.real import weights
from tests.real.vllm import FAULT_CODE, RIG, Vllm
from tests.support.bundles import packed
from tests.support.node import NodeAgent
from tests.support.private import PRIVATELY
from tests.support.programs import Watchdog, bundle_files
from tests.support.waiting import free_port, wait_for

LONGER_THAN_A_RECORDING = 65


def hang(folder, keep):
    with Vllm(folder / "vllm") as server, watching(folder, server) as watchdog:
        server.wait_until_ready()
        hang_and_recover(server, watchdog, watchdog.state_dir)
        keep(watchdog, has_later=False)


def hang_and_recover(server, watchdog, state_dir):
    watchdog.reaches("idle")
    with server.fault("rank1"):
        server.send_and_forget()
        watchdog.reaches("stalled")
    wait_for(lambda: any(each["resolved_at"] for each in saved_incidents(state_dir)), "its end to be saved")


def saved_incidents(state_dir):
    return [json.loads(path.read_text())["incident"] for path in state_dir.glob("**/incidents/*.json")]


def node(folder, keep):
    with (
        NodeAgent(folder / "agent", "--node-name", "node-a") as agent,
        Vllm(folder / "first") as first,
        Vllm(folder / "second") as second,
    ):
        first.wait_until_ready()
        second.wait_until_ready()
        hang_and_recover(first, agent.watcher_of(pid=first.pid), agent.state_dir)
        agent.watcher_of(pid=second.pid).reaches("idle")
        os.kill(second.titled("VLLM::Worker_TP1"), signal.SIGKILL)
        second.process.wait(120)
        wait_for(lambda: len(saved_incidents(agent.state_dir)) == 2, "the crash to be saved")
        keep(agent, has_later=False)


def crash(folder, keep):
    with Vllm(folder / "vllm") as server, watching(folder, server) as watchdog:
        server.wait_until_ready()
        watchdog.reaches("idle")
        os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGKILL)
        keep(watchdog)


def log_failure(folder, keep):
    with Vllm(folder / "vllm") as server, watching(folder, server) as watchdog:
        server.wait_until_ready()
        with server.fault("rank1", "raise"):
            server.send_and_forget()
            keep(watchdog)


def startup_hang(folder, keep):
    with (
        Vllm(folder / "vllm", model=weights.never_opening(folder)) as server,
        watching(folder, server, "--startup-stall-after", "30s") as watchdog,
    ):
        keep(watchdog)


def group(folder, keep):
    nodes = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        Vllm(folder / "first", *nodes, "--node-rank", "0") as first,
        Vllm(folder / "second", *nodes, "--node-rank", "1", "--headless") as second,
        watching(folder, second, name="node-b") as peer,
        watching(folder, first, "--peer", peer.url) as leader,
    ):
        first.wait_until_ready()
        with second.fault("rank1"):
            first.send_and_forget()
            keep(leader)


def watching(folder, server, *options, name="node-a"):
    return Watchdog(folder / name, "--pid", server.pid, "--node-name", name, *options)


def record(situation, scratch, destination):
    paths = {scratch: "/run/test", FAULT_CODE: "/opt/faults", RIG: "/opt/rig", sys.prefix: "/opt/venv"}
    paths[sys.base_prefix] = "/usr/local"

    def shortened(data):
        for path, short in paths.items():
            data = data.replace(str(path).encode(), short.encode())
        return data

    def save(name, data):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_bytes(repacked(data, shortened) if name.endswith(".gz") else shortened(data))

    def keep(watchdog, has_later=True):
        if has_later:
            wait_for(watchdog.incidents, "an incident", 400)
            time.sleep(LONGER_THAN_A_RECORDING)
            save("later.tar.gz", watchdog.get("/dump").content)
        for path in (*watchdog.state_dir.rglob("[!.]*.json"), *watchdog.state_dir.rglob("[!.]*.tar.gz")):
            save(str(path.relative_to(watchdog.state_dir)), path.read_bytes())

    situation(scratch, keep)


def repacked(bundle, change):
    return packed({name: change(data) for name, data in bundle_files(bundle).items()})


if __name__ == "__main__":
    if not os.environ.get("IS_PRIVATE"):
        again = ["unshare", "--uts", *PRIVATELY, sys.executable, "-m", __spec__.name, sys.argv[1]]
        sys.exit(subprocess.run(again, env={**os.environ, "IS_PRIVATE": "1"}).returncode)
    socket.sethostname("node-a")
    for each in (hang, node, crash, group, log_failure, startup_hang):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            record(each, Path(name), Path(sys.argv[1], each.__name__.replace("_", "-")))
