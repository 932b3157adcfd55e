"""Each fault and each healthy case on real vLLM, seen by the watchdog and by its rivals in the same run.

Usage: python -m benchmarks.side_by_side [WORD...], where a word picks cases by name.
"""

import contextlib
import functools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.rivals import KEEN_OPTIONS, NAMES, NOBODY, VLLM_ITSELF, Rivals
from tests.real import weights
from tests.real.vllm import A_GRAMMAR, COMPILES, ILLEGAL_ACCESS, ONE_PROCESS, TINY_BATCHES, Vllm
from tests.support.programs import Watchdog
from tests.support.waiting import wait_for

PROBE_SECONDS = 35  # three tries, ten seconds apart
PAST_VLLMS_TIMEOUT = 310 + PROBE_SECONDS
PAST_STARTUP_ALLOWANCE = 150
ONE_GPU = {"ranks": 1, "env": ONE_PROCESS}


@dataclass(frozen=True)
class Fault:
    inject: Callable
    clients: int = 0
    patience: float = PAST_VLLMS_TIMEOUT  # shorter where no call to a worker is waiting, as only those time out
    arguments: tuple = ()
    shape: dict = field(default_factory=dict)


def switch(name, order="sleep"):
    def inject(server, watchdog, stack):
        stack.enter_context(server.fault(name, order))
        server.send_and_forget(timeout=600)

    return inject


def stick_amid_cancellations(server, watchdog, stack):
    stack.enter_context(server.fault("rank1"))
    stack.enter_context(server.load(clients=5, timeout=0.95))


def kill(title, number):
    return lambda server, watchdog, stack: os.kill(server.titled(title), number)


def stick_engine_1(server, watchdog, stack):
    [pid] = (each["pid"] for each in watchdog.status()["processes"] if (each["role"], each["engine"]) == ("worker", 1))
    stack.enter_context(server.fault(f"pid{pid}"))


def block_one_front_end(server, watchdog, stack):
    stack.enter_context(server.fault(f"api{server.titled('VLLM::APIServer_1')}"))
    stack.enter_context(server.load(clients=4, tokens=4, timeout=2))


def log_an_illegal_access(server, watchdog, stack):
    with server.log.open("a") as log:
        log.write(ILLEGAL_ACCESS)


SERVING_FAULTS = {
    "worker killed": Fault(kill("VLLM::Worker_TP1", signal.SIGKILL), clients=1),
    "worker aborted": Fault(kill("VLLM::Worker_TP1", signal.SIGABRT), clients=1),
    "rank stuck from idle": Fault(switch("rank1")),
    "rank stuck mid-generation": Fault(switch("rank1"), clients=1),
    "rank spinning": Fault(switch("rank1", "spin"), clients=1),
    "rank stuck, requests cancelled": Fault(stick_amid_cancellations),
    "rank raises": Fault(switch("rank1", "raise")),
    "worker stopped": Fault(kill("VLLM::Worker_TP1", signal.SIGSTOP), clients=1),
    "engine stopped": Fault(kill("VLLM::EngineCore", signal.SIGSTOP), clients=1, patience=60),
    "fatal line, planted": Fault(log_an_illegal_access, patience=60),
    "API loop blocked": Fault(switch("api"), patience=60),
    "outage of one front end of two": Fault(block_one_front_end, patience=35, arguments=("--api-server-count", "2")),
    "single-GPU shape stuck": Fault(switch("rank0"), clients=1, shape=ONE_GPU),
    "one engine of two stuck": Fault(
        stick_engine_1, clients=4, arguments=("--data-parallel-size", "2"), shape={"ranks": 1}
    ),
}
# A switch, its order, how long to wait, and the options of the one request that a client then sends, if any.
OUTAGES = {
    "outages outside the model": {
        "rank asleep, for comparison": ("rank1", "sleep", 25, {}),
        "tokenizer blocked, no client": ("tokenizer", "", 40, None),
        "input thread blocked": ("input_block", "", 30, {}),
        "scheduler blocked": ("scheduler", "", 30, {}),
        "output thread blocked": ("output_block", "", 30, {}),
        "output handler blocked": ("handler_block", "", 30, {}),
        "no cache blocks": ("no_blocks", "", 128, {}),
        "a grammar never compiles": ("grammar", "", 128, A_GRAMMAR),
        "input thread dies": ("input_die", "", 30, {}),
    },
    "outage of the output thread": {"output thread dies": ("output_die", "", 30, {})},
}


@contextlib.contextmanager
def contest(folder, *arguments, **shape):
    with (
        Vllm(folder / "vllm", *arguments, **shape) as server,
        Watchdog(folder / "dog", "--pid", server.pid) as watchdog,
        Watchdog(folder / "keen", "--pid", server.pid, *KEEN_OPTIONS) as keen,
        Rivals(server, watchdog, keen) as rivals,
    ):
        server.watchdogs = watchdog, keen
        yield server, watchdog, rivals


def outcome(rivals, patience):
    while rivals.elapsed() < patience and len(rivals.alarms) < len(NAMES):
        if gave_up := rivals.alarms.get(VLLM_ITSELF):
            patience = gave_up.after_seconds + PROBE_SECONDS
        time.sleep(0.5)

    def cell(alarm):
        if not alarm:
            return f"not in {rivals.elapsed():.0f} s"
        return f"{alarm.after_seconds:.1f} s" + ("" if alarm.named == NOBODY else f", {alarm.named}")

    return [cell(rivals.alarms.get(name)) for name in NAMES]


def warmed_up(server):
    """With enough steps for `auto` to learn from."""
    server.wait_until_ready().complete(tokens=1000).raise_for_status()
    return server


def outages(name, folder):
    """One server has them in turn, since it survives all but the last."""
    with contest(folder) as (server, _, rivals):
        warmed_up(server).complete(**A_GRAMMAR).raise_for_status()
        for label, (switch_name, order, patience, options) in OUTAGES[name].items():
            for watchdog in server.watchdogs:
                watchdog.reaches("idle")
            with server.fault(switch_name, order):
                rivals.reset()
                if options is not None:
                    server.send_and_forget(timeout=600, **options)
                yield label, outcome(rivals, patience)


def serving_fault(name, folder):
    fault = SERVING_FAULTS[name]
    with (
        contest(folder, *fault.arguments, **fault.shape) as (server, watchdog, rivals),
        contextlib.ExitStack() as stack,
    ):
        stack.enter_context(warmed_up(server).load(fault.clients, timeout=600))
        time.sleep(11)  # the probe has seen it up
        rivals.reset()
        fault.inject(server, watchdog, stack)
        yield name, outcome(rivals, fault.patience)


def startup_fault(folder, *arguments, first_line="Starting to load model", **shape):
    with contest(folder, *arguments, **shape) as (server, _, rivals):
        wait_for(lambda: first_line in server.output(), first_line, 300)
        rivals.reset()
        return outcome(rivals, PAST_STARTUP_ALLOWANCE)


def weights_never_open(name, folder):
    yield name, startup_fault(folder, model=weights.never_opening(folder))


def weights_stall(name, folder):
    with weights.throttled(folder) as mount:
        yield name, startup_fault(folder, model=mount.path)


def download_lock_held(name, folder):
    with weights.download_lock_held(folder) as (_, online):
        yield name, startup_fault(folder, "--download-dir", folder, **online)


def bad_interface(name, folder):
    yield name, startup_fault(folder, first_line="Unable to find address for", env={"GLOO_SOCKET_IFNAME": "nope0"})


def scene(name, rivals):
    """The row for what has happened since the last one."""
    row = f"{name} ({rivals.elapsed():.0f} s)", ["FALSE ALARM" if each in rivals.alarms else "quiet" for each in NAMES]
    rivals.reset()
    return row


def saturate(server):
    with server.load(clients=40, tokens=40):
        time.sleep(40)


def a_healthy_life(name, folder):
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cold")}
    with weights.throttled(folder, 2.7) as mount, contest(folder, model=mount.path, env=cold) as (server, _, rivals):
        wait_for(lambda: server.http.get("/health").is_success, "vLLM to start", 600)
        yield scene("start-up with slow weights", rivals)
        server.complete(temperature=0.8).raise_for_status()
        yield scene("cold compile while serving", rivals)
        time.sleep(30)
        yield scene("idleness", rivals)
        saturate(server)
        yield scene("saturation", rivals)
        rivals.is_exit_expected = True
        server.process.terminate()
        server.process.wait(400)
        time.sleep(5)
        yield scene("clean SIGTERM", rivals)


def slow_steps(name, folder):
    with contest(folder, env={"TORCHINDUCTOR_CACHE_DIR": str(folder / "cold")}) as (server, _, rivals):
        warmed_up(server)
        time.sleep(8)
        rivals.reset()
        with server.fault("rank1", "compute"):
            server.send_and_forget()
            time.sleep(10)
        yield scene("a first step of 10 s", rivals)
        server.complete(**COMPILES).raise_for_status()
        yield scene("a cold compile after short steps", rivals)


def long_prefill(name, folder, **shape):
    with contest(folder, *TINY_BATCHES, **shape) as (server, _, rivals):
        server.wait_until_ready()
        yield scene("start-up", rivals)
        server.complete(prompt=list(range(100, 1100)), tokens=1).raise_for_status()
        yield scene(name, rivals)


def without_metrics(name, folder):
    with contest(folder, "--disable-log-stats") as (server, _, rivals):
        saturate(server.wait_until_ready())
        yield scene(name, rivals)


# Each starts one server, and yields rows.
CASES = {
    **dict.fromkeys(SERVING_FAULTS, serving_fault),
    **dict.fromkeys(OUTAGES, outages),
    "weights never open": weights_never_open,
    "weights stall": weights_stall,
    "download lock held": download_lock_held,
    "bad interface": bad_interface,
    "healthy life": a_healthy_life,
    "slow steps": slow_steps,
    "long prefill": long_prefill,
    "long prefill, single-GPU shape": functools.partial(long_prefill, **ONE_GPU),
    "--disable-log-stats": without_metrics,
}

if __name__ == "__main__":
    print("| Case |", " | ".join(NAMES), "|\n|" + "---|" * (len(NAMES) + 1))
    for case, play in CASES.items():
        if not sys.argv[1:] or any(word in case for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as temporary:
                for label, cells in play(case, Path(temporary)):
                    print(f"| {label} |", " | ".join(cells), "|", flush=True)
