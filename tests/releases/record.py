"""Records what a release stores, from faults in real vLLM. Usage: python -m tests.releases.record FOLDER

Run it once for each new format, as root in `unshare --net` with only loopback up, so that no address is recorded.
Each situation gives a state folder, and `later.tar.gz`: a dump from when the fault's beginning is over a minute old.
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.real import weights
from tests.real.vllm import FAULT_CODE, RIG, Vllm
from tests.support.bundles import packed
from tests.support.programs import Watchdog, bundle_files
from tests.support.waiting import free_port, wait_for

LONGER_THAN_A_RECORDING = 65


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
    with Vllm(folder / "vllm", model=weights.never_opening(folder)) as server, watching(folder, server) as watchdog:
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
            keep(leader, {"peer-stuck.json": peer})
            os.kill(second.titled("VLLM::Worker_TP1"), signal.SIGKILL)
            peer.reaches("crashed")
            keep(None, {"peer-crashed.json": peer})


def watching(folder, server, *options, name="node-a"):
    return Watchdog(folder / name, "--pid", server.pid, "--node-name", name, *options)


def record(situation, scratch, destination):
    paths = {scratch: "/run/test", FAULT_CODE: "/opt/faults", RIG: "/opt/rig", sys.base_prefix: "/usr/local"}

    def shortened(data):
        for path, short in paths.items():
            data = data.replace(str(path).encode(), short.encode())
        return data

    def save(name, data):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_bytes(repacked(data, shortened) if name.endswith(".gz") else shortened(data))

    def keep(watchdog, pages=None):
        if watchdog:
            wait_for(watchdog.incidents, "an incident", 400)
            time.sleep(LONGER_THAN_A_RECORDING)
            save("later.tar.gz", watchdog.get("/dump").content)
            for path in watchdog.state_dir.glob("incidents/*"):
                save(f"incidents/{path.name}", path.read_bytes())
        for name, peer in (pages or {}).items():
            save(name, peer.get("/observations?sample=true").content)

    situation(scratch, keep)


def repacked(bundle, change):
    return packed({name: change(data) for name, data in bundle_files(bundle).items()})


if __name__ == "__main__":
    for each in (crash, log_failure, startup_hang, group):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            record(each, Path(name), Path(sys.argv[1], each.__name__.replace("_", "-")))
