"""Each fault and each healthy case on real vLLM, seen by the watchdog and by its rivals in the same run.

Usage: python -m benchmarks.side_by_side [--patience SECONDS] [WORD...], where a word picks cases by name.
"""

import argparse
import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.rivals import NAMES, Rivals
from tests.real.test_hangs import ILLEGAL_ACCESS
from tests.real.test_shapes import TINY_BATCHES
from tests.real.vllm import MODEL, ONE_PROCESS, Vllm
from tests.support.programs import Watchdog
from tests.support.waiting import wait_for


def switch(name, order="sleep"):
    def inject(server, _):
        (server.faults / name).write_text(order)
        server.send_and_forget()

    return inject


def kill(title, number):
    return lambda server, _: os.kill(server.titled(title), number)


def stick_engine_1(server, watchdog):
    [pid] = (each["pid"] for each in watchdog.status()["processes"] if (each["role"], each["engine"]) == ("worker", 1))
    (server.faults / f"pid{pid}").write_text("sleep")


def log_an_illegal_access(server, _):
    with server.log.open("a") as log:
        log.write(ILLEGAL_ACCESS)


def weights_that_never_open(folder):
    model = shutil.copytree(MODEL, folder / "model", ignore=shutil.ignore_patterns("*.safetensors", ".cache"))
    os.mkfifo(model / "model.safetensors")
    return model


def long_prefill(server):
    server.complete(prompt=list(range(100, 1100)), tokens=1)


def saturate(server):
    with server.load(clients=40, tokens=40):
        time.sleep(40)


SINGLE = {"ranks": 1, "env": ONE_PROCESS}
# Name: (the fault, the clients that keep it busy, vLLM's arguments, its shape).
SERVING_FAULTS = {
    "rank stuck from idle": (switch("rank1"), 0, (), {}),
    "rank stuck mid-generation": (switch("rank1"), 1, (), {}),
    "rank spinning": (switch("rank1", "spin"), 1, (), {}),
    "worker stopped": (kill("VLLM::Worker_TP1", signal.SIGSTOP), 1, (), {}),
    "engine stopped": (kill("VLLM::EngineCore", signal.SIGSTOP), 1, (), {}),
    "rank raises": (switch("rank1", "raise"), 0, (), {}),
    "worker killed": (kill("VLLM::Worker_TP1", signal.SIGKILL), 1, (), {}),
    "worker aborted": (kill("VLLM::Worker_TP1", signal.SIGABRT), 1, (), {}),
    "fatal line only": (log_an_illegal_access, 0, (), {}),
    "API loop blocked": (switch("api"), 0, (), {}),
    "single-GPU shape stuck": (switch("rank0"), 0, (), SINGLE),
    "one engine of two stuck": (stick_engine_1, 4, ("--data-parallel-size", "2"), {"ranks": 1}),
}
# Name: (the line from which time counts, the shape).
STARTUP_FAULTS = {
    "weights never open": ("Starting to load model", lambda folder: {"model": weights_that_never_open(folder)}),
    "bad interface": ("Unable to find address for", lambda _: {"env": {"GLOO_SOCKET_IFNAME": "nope0"}}),
}
HEALTHY = {
    "healthy: start-up, idleness, saturation": (lambda server: (time.sleep(30), saturate(server)), (), {}),
    "healthy: long prefill": (long_prefill, TINY_BATCHES, {}),
    "healthy: long prefill, single-GPU shape": (long_prefill, TINY_BATCHES, SINGLE),
    "healthy: no metrics": (saturate, ("--disable-log-stats",), {}),
}


@contextlib.contextmanager
def contest(folder, arguments, shape):
    with (
        Vllm(folder / "vllm", *arguments, **shape) as server,
        Watchdog(folder / "dog", "--pid", server.pid) as watchdog,
        Rivals(server, watchdog) as rivals,
    ):
        yield server, watchdog, rivals


def outcome(rivals, patience):
    while time.time() - rivals.since < patience and len(rivals.alarms) < len(NAMES):
        ended_at = rivals.alarms.get("vLLM's timeout")
        if ended_at and time.time() - ended_at > 35:  # the probe has had its three tries
            break
        time.sleep(0.5)
    waited = time.time() - rivals.since
    cells = [
        f"{rivals.alarms[name] - rivals.since:.1f} s" if name in rivals.alarms else f"not in {waited:.0f} s"
        for name in NAMES
    ]
    named = {
        key: value for key, value in (rivals.culprit or {}).items() if key in ("rank", "pid") and value is not None
    }
    return [*cells, f"rank {named['rank']}" if "rank" in named else "the process" if named else "nobody"]


def run_case(name, folder, patience):
    if name in HEALTHY:
        exercise, arguments, shape = HEALTHY[name]
        with contest(folder, arguments, shape) as (server, _, rivals):
            exercise(server.wait_until_ready())
            return [*("FALSE ALARM" if each in rivals.alarms else "quiet" for each in NAMES), ""]
    if name in STARTUP_FAULTS:
        line, shape = STARTUP_FAULTS[name]
        with contest(folder, (), shape(folder)) as (server, _, rivals):
            wait_for(lambda: line in server.output(), line, 300)
            rivals.reset()
            return outcome(rivals, patience)
    inject, clients, arguments, shape = SERVING_FAULTS[name]
    with contest(folder, arguments, shape) as (server, watchdog, rivals), server.wait_until_ready().load(clients):
        time.sleep(11)  # the probe has seen it up
        rivals.reset()
        inject(server, watchdog)
        return outcome(rivals, patience)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=345, help="how long to wait for the slowest rival")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    print("| Case |", " | ".join(NAMES), "| Named |\n|" + "---|" * (len(NAMES) + 2))
    for case in [*SERVING_FAULTS, *STARTUP_FAULTS, *HEALTHY]:
        if not options.words or any(word in case for word in options.words):
            with tempfile.TemporaryDirectory() as temporary:
                print(f"| {case} |", " | ".join(run_case(case, Path(temporary), options.patience)), "|", flush=True)
