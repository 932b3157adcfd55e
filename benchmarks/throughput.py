"""vLLM's throughput with and without the watchdog, in alternating runs on one server.

For a run without it, the watchdog is frozen. Starting it afresh would measure its start, which it pays only once.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.real.vllm import Vllm
from tests.self_faults.vigil import frozen
from tests.support.programs import Watchdog

PAIRS = 60
SECONDS = 4
T_95 = 2.0  # Student's t, for PAIRS - 1 degrees of freedom


def tokens_per_second(server):
    def reading():
        return server.generation()[0].tokens, time.monotonic()

    tokens_before, began = reading()
    time.sleep(SECONDS)
    tokens, ended = reading()
    return (tokens - tokens_before) / (ended - began)


def main(folder):
    rates = {False: [], True: []}
    with (
        Vllm(folder / "vllm") as server,
        Watchdog(folder / "dog", "--pid", server.pid) as watchdog,
        server.wait_until_ready().load(clients=8),
    ):
        watchdog.reaches("serving")
        tokens_per_second(server)
        for pair in range(PAIRS):
            for is_watched in (False, True) if pair % 2 else (True, False):  # so that a drift favours neither
                with contextlib.nullcontext() if is_watched else frozen(watchdog):
                    rates[is_watched].append(tokens_per_second(server))
    for is_watched, runs in rates.items():
        spread = f"standard deviation {statistics.stdev(runs):.1f}, from {min(runs):.1f} to {max(runs):.1f}"
        print(f"{'with' if is_watched else 'without'} the watchdog: {statistics.mean(runs):.1f} tokens/s, {spread}")
    usual = statistics.mean(rates[False])
    changes = [100 * (watched - alone) / usual for watched, alone in zip(rates[True], rates[False], strict=True)]
    margin = T_95 * statistics.stdev(changes) / PAIRS**0.5
    print(f"change within a pair: {statistics.mean(changes):+.1f} %, give or take {margin:.1f} at 95 % confidence")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
