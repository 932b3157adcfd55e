"""vLLM's throughput with and without the watchdog, in alternating runs on one server."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.real.vllm import Vllm
from tests.support.programs import Watchdog
from vllm_collectors.vllm_metrics import parse_metrics

PAIRS = 6
SECONDS = 15


def tokens_per_second(server):
    def reading():
        lines = server.http.get("/metrics").content.splitlines()
        generated = b"\n".join(line for line in lines if line.startswith(b"vllm:generation_tokens_total"))
        return parse_metrics(generated)[0].tokens, time.monotonic()

    tokens_before, began = reading()
    time.sleep(SECONDS)
    tokens, ended = reading()
    return (tokens - tokens_before) / (ended - began)


def main(folder):
    rates = {False: [], True: []}
    with Vllm(folder / "vllm") as server, server.wait_until_ready().load(clients=8):
        tokens_per_second(server)
        for pair in range(PAIRS):
            for is_watched in (False, True) if pair % 2 else (True, False):  # so that a drift favours neither
                with contextlib.ExitStack() as stack:
                    if is_watched:
                        stack.enter_context(Watchdog(folder / "dog", "--pid", server.pid)).reaches("serving")
                    rates[is_watched].append(tokens_per_second(server))
    for is_watched, runs in rates.items():
        spread = f"standard deviation {statistics.stdev(runs):.1f}, from {min(runs):.1f} to {max(runs):.1f}"
        print(f"{'with' if is_watched else 'without'} the watchdog: {statistics.mean(runs):.1f} tokens/s, {spread}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
