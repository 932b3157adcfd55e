"""The watchdog's CPU and memory. Usage: python -m benchmarks.cost [stand-in] [vllm]"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.usage import measure
from tests.real.vllm import Vllm
from tests.support.programs import Program, StandIn, Watchdog

SECONDS = 120  # the longest time between two routine samples


def report(label, watchdog, state, seconds=SECONDS):
    watchdog.reaches(state, seconds=400)
    time.sleep(5)
    print(f"{label}: {measure(watchdog, seconds)}", flush=True)


def report_a_hang(label, server, watchdog):
    (server.faults / "rank1").touch()
    watchdog.reaches("suspect")
    print(f"{label}, while suspect: {measure(watchdog, 14)}", flush=True)
    report(f"{label}, during an incident", watchdog, "stalled", seconds=40)


def on_the_stand_in(folder, ranks):
    with StandIn(folder / "server", ranks=ranks) as server, Watchdog(folder / "dog", "--pid", server.pid) as watchdog:
        report(f"{ranks} workers, idle", watchdog, "idle")
        server.generate()
        report(f"{ranks} workers, busy", watchdog, "serving")
        report_a_hang(f"{ranks} workers", server, watchdog)


def crowd(folder):
    others = Program(["sh", "-c", "for _ in $(seq 2000); do sleep 3600 & done; echo ready; wait"], folder / "crowd.log")
    others.printed("ready")
    return others


def on_a_crowded_host(folder):
    with (
        crowd(folder),
        StandIn(folder / "crowded", ranks=8) as server,
        Watchdog(folder / "dog", "--pid", server.pid) as watchdog,
    ):
        report("8 workers, idle, 2,000 other processes", watchdog, "idle")


def on_vllm(folder):
    """The two watchdogs run at once, and are measured at once."""
    with (
        Vllm(folder / "vllm") as server,
        Watchdog(folder / "dog", "--pid", server.pid) as watchdog,
        Watchdog(folder / "auto", "--pid", server.pid, "--stall-after", "auto") as auto,
        ThreadPoolExecutor() as pool,
    ):

        def report_both(label, state):
            list(pool.map(report, (label, f"{label}, auto"), (watchdog, auto), (state, state)))

        server.wait_until_ready()
        lines = server.output().count("\n")
        report_both("vLLM, idle", "idle")
        print(f"vLLM's log gained {server.output().count(chr(10)) - lines} lines from both in {SECONDS + 5} s")
        with server.load(clients=4):
            report_both("vLLM, busy", "serving")
            auto.kill()
            report_a_hang("vLLM", server, watchdog)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["stand-in", "vllm"]
    with tempfile.TemporaryDirectory() as name:
        if "stand-in" in parts:
            for size in (8, 80):
                (Path(name) / str(size)).mkdir()
                on_the_stand_in(Path(name) / str(size), size)
            on_a_crowded_host(Path(name))
        if "vllm" in parts:
            on_vllm(Path(name))
