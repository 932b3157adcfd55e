"""The node agent's cost, by the number of servers, on a crowded host. Usage: python -m benchmarks.node [SERVERS...]"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cost import SECONDS, crowd
from benchmarks.usage import measure
from tests.support.node import NodeAgent
from tests.support.private import PRIVATELY
from tests.support.programs import Program, StandIn
from tests.support.waiting import wait_for

_FLOOD = """while :; do yes 'ERROR ValueError: x' | head -c 20000000; sleep 1; truncate -s 0 "$0"; done"""


def report(folder, servers):
    """Every other server is generating."""
    for server in servers[::2]:
        server.generate()
    wanted = sorted(("serving", "idle")[number % 2] for number in range(len(servers)))
    with NodeAgent(folder) as agent:
        wait_for(lambda: sorted(each["state"] for each in agent.servers()) == wanted, agent.servers, 200)
        time.sleep(15)
        print(f"{len(servers)} servers: {measure(agent, SECONDS)}", flush=True)
        assert (agent.metric("incidents_total"), len(agent.servers())) == (0, len(servers))


def report_a_flood(folder, noisy, stuck):
    with NodeAgent(folder) as agent, Program(["sh", "-c", _FLOOD, noisy.log], noisy.log):
        watcher = agent.watcher_of(pid=stuck.pid, state="idle")
        (stuck.faults / "rank1").touch()
        began = time.monotonic()
        stuck.generate(5)
        rank = watcher.reaches("stalled")["incident"]["culprit"]["rank"]
        print(f"beside a flood, rank {rank} is named in {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    if not os.environ.get("IS_PRIVATE"):
        again = [*PRIVATELY, sys.executable, "-m", "benchmarks.node", *sys.argv[1:]]
        os.execvpe(again[0], again, {**os.environ, "IS_PRIVATE": "1"})
    with tempfile.TemporaryDirectory() as name, crowd(Path(name)), contextlib.ExitStack() as stack:
        started = []
        for count in sorted(map(int, sys.argv[1:] or (1, 8, 32))):
            started += [stack.enter_context(StandIn(Path(name) / str(each))) for each in range(len(started), count)]
            report(Path(name) / f"agent-{count}", started)
        report_a_flood(Path(name) / "flood", *started[:2])
