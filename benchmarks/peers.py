"""One leader and many nodes of 8 ranks, played on loopback from recorded stacks. One remote rank is stuck."""

import json
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.usage import measure
from tests.diagnosis.stacks import recorded
from tests.support.programs import StandIn, Watchdog
from tests.support.waiting import wait_for
from vllm_collectors.observations import Stack
from vllm_watchdog.diagnosis.inputs import NodeReport, ProcessView
from vllm_watchdog.diagnosis.stack_reading import read_stack
from vllm_watchdog.evidence.capture import NodePage
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.verdict import State

RANKS = 8
STUCK_RANK = 13


def page(node, *, has_stacks):
    views, stacks = [], []
    for rank in range(node * RANKS, (node + 1) * RANKS):
        threads = recorded("0.32-rank1-stuck")[f"Worker_TP{int(rank == STUCK_RANK)}"]
        stacks.append(Stack(at=0, pid=1000 + rank, threads=threads))
        reading = read_stack(stacks[-1])
        doing = {"activity": reading.activity, "frame": reading.frame, "is_steady": True}
        views.append(ProcessView(pid=1000 + rank, host=f"node{node}", rank=rank, engine=0, **doing))
    report = NodeReport(host=f"node{node}", state=State.SERVING, views=tuple(views), quiet_for=1000)
    return to_json(NodePage(at=0, instance=str(node), report=report, stacks=tuple(stacks) if has_stacks else ()))


def play(node):
    pages = {has_stacks: page(node, has_stacks=has_stacks) for has_stacks in (False, True)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(pages["sample=True" in self.path])

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"--peer=127.0.0.1:{server.server_port}"


def timed(watchdog, path):
    began = time.monotonic()
    watchdog.get(path).raise_for_status()
    return f"{path} in {time.monotonic() - began:.2f} s"


def main(folder, nodes):
    peers = [play(node) for node in range(1, nodes)]
    with (
        StandIn(folder / "server", ranks=RANKS) as server,
        Watchdog(folder / "dog", "--pid", server.pid, *peers) as dog,
    ):
        dog.reaches("idle")
        healthy = measure(dog, 15)
        (server.faults / "wait").touch()  # the leader's own ranks wait in their collective
        server.generate()
        hung_at = time.monotonic()
        culprit = wait_for(lambda: (dog.status()["incident"] or {}).get("culprit"), "a culprit")
        caught_in = time.monotonic() - hung_at
        assert (culprit["rank"], culprit["host"]) == (STUCK_RANK, "node1")
        answers = ", ".join(timed(dog, path) for path in ("/status", "/report", "/dump"))
        assert len(json.loads(dog.dump()["verdict.json"])["processes"]) == nodes * RANKS + 2
        print(
            f"{nodes} nodes: named in {caught_in:.1f} s; {answers}\n  healthy: {healthy}\n  stalled: {measure(dog, 15)}"
        )


if __name__ == "__main__":
    for size in (4, 20, 40):
        with tempfile.TemporaryDirectory() as name:
            main(Path(name), size)
