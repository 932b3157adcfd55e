"""Measures `vllm-watchdog diagnose` on large logs: speed against a plain regular-expression scan, and peak memory.

Times are CPU time, which other work disturbs less than it does the clock.

python -m benchmarks.log_speed [--megabytes 200] [--only chatter] [--no-baseline]
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figures

PHRASES = (
    *("out of memory", "illegal memory access", "device-side assert", "watchdog caught", "nccl error", "timed out"),
    *("segmentation fault", "died unexpectedly", "connection closed", "traceback", "unable to find address", "xid"),
)
HEAD = "INFO 01-02 03:04:05 [core.py:93] Initializing a V1 LLM engine (v0.11.2) with config: tensor_parallel_size=8\n"
NO_PLUGIN = "libnccl-net.so: cannot open shared object file: No such file or directory"
# Each log ends with this, so that a run which skips the end cannot pass.
TAIL = "\n[rank1]:[E102 03:04:06.1 ProcessGroupNCCL.cpp:1] CUDA error: uncorrectable ECC error encountered\n"


def chatter(rng: random.Random) -> Iterator[str]:
    while True:
        rank = rng.randrange(8)
        peer = (rank + 1) % 8
        pointer = f"0x7f{rng.getrandbits(40):x}"
        message = rng.choice(
            (
                f"Channel {rng.randrange(24):02}/0 : {rank}[{rank}] -> {peer}[{peer}] via P2P/IPC/read",
                f"AllReduce: opCount {rng.getrandbits(16):x} sendbuff {pointer} recvbuff {pointer} count 8192 op 0",
                f"comm {pointer} rank {rank} nranks 8 cudaDev {rank} nvmlDev {rank} busId 3b000 - Init COMPLETE",
                "Connected all rings",
            )
        )
        yield f"node-a:{400 + rank}:{400 + rank} [{rank}] NCCL INFO {message}\n"


def setup(rng: random.Random) -> Iterator[str]:
    """What each rank prints for each communicator, with the harmless errors and vLLM's own milestones."""
    while True:
        for rank in range(4):
            header = f"node-a:{400 + rank}:{400 + rank} [{rank}] NCCL INFO "
            yield f"(Worker pid={400 + rank}) INFO 01-02 03:04:05 [pynccl.py:70] vLLM is using nccl==2.27.5\n"
            yield f"{header}Bootstrap : Using eth0:192.0.2.7<0>\n"
            yield f"{header}NET/Plugin : dlerror={NO_PLUGIN}\n"
            yield f"{header}Trees {' '.join(f'[{channel}] 1/-1/-1->{rank}->-1' for channel in range(24))}\n"
            for channel in range(48):
                peer = rng.randrange(4)
                yield f"{header}Channel {channel:02}/0 : {rank}[{rank}] -> {peer}[{peer}] via P2P/IPC/read\n"
            yield f"{header}comm 0x{rng.getrandbits(32):x} rank {rank} nranks 4 cudaDev {rank} - Init COMPLETE\n"


def access(rng: random.Random) -> Iterator[str]:
    while True:
        for _ in range(200):
            client = f"192.0.2.{rng.randrange(255)}:{rng.randrange(30000, 60000)}"
            yield f'(APIServer pid=7) INFO:     {client} - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
        yield (
            "(APIServer pid=7) INFO 01-02 03:04:05 [loggers.py:236] Engine 000: Avg prompt throughput: 10.0 tokens/s, "
            "Avg generation throughput: 90.0 tokens/s, Running: 4 reqs, Waiting: 0 reqs, GPU KV cache usage: 5.2%\n"
        )


def frames(rng: random.Random, header: str) -> Iterator[str]:
    yield f"{header}Traceback (most recent call last):\n"
    while True:
        yield f'{header}  File "/lib/vllm/v1/engine/async_llm.py", line {rng.randrange(900)}, in output_handler\n'
        yield f"{header}    outputs = await engine_core.get_output_async()\n"


def storm(rng: random.Random) -> Iterator[str]:
    header = "(APIServer pid=7) ERROR 01-02 03:04:05 [async_llm.py:524] "
    while True:
        yield from itertools.islice(frames(rng, header), 21)
        yield f"{header}vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"


class Log(NamedTuple):
    title: str
    rows: Callable[[random.Random], Iterator[str]]


LOGS = {
    "chatter": Log("`NCCL_DEBUG=INFO` chatter", chatter),
    "setup": Log("NCCL's set-up lines, repeated", setup),
    "access": Log("Access log", access),
    "storm": Log("An error storm: nothing but tracebacks", storm),
    "endless-traceback": Log("One endless traceback", lambda rng: frames(rng, "")),
    "one-line": Log("One line", lambda rng: (f"{rng.getrandbits(64):x} " for _ in itertools.count())),
}


def write(path: Path, name: str, megabytes: int) -> None:
    block = bytearray()
    rows = LOGS[name].rows(random.Random(1))
    while len(block) < 1_000_000:
        block += next(rows).encode()
    with path.open("wb") as file:
        file.write(HEAD.encode())
        for _ in range(megabytes):
            file.write(block)
        file.write(TAIL.encode())


def baseline_seconds(path: Path) -> float:
    search = re.compile("|".join(PHRASES), re.IGNORECASE).search
    began = time.process_time()
    with path.open() as file:
        sum(1 for line in file if search(line))
    return time.process_time() - began


def diagnose(path: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB of the whole command, the interpreter's start included."""
    command = [sys.executable, "-m", "vllm_watchdog", "diagnose", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    if (kind := json.loads(output)["incident"]["kind"]) != "hardware_fault":
        raise SystemExit(f"{path.name} was diagnosed as {kind}, so its timing means nothing.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def report(figures: Figures, megabytes: int, names: Iterable[str] = LOGS, *, with_baseline: bool) -> None:
    figures.table("Speed on logs", f"{megabytes} MB of", "CPU time", "Peak memory", *["Baseline"] * with_baseline)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.log"
            write(path, name, megabytes)
            seconds, peak = diagnose(path)
            cells = [LOGS[name].title, f"{seconds:.1f} s", f"{peak:.0f} MiB"]
            if with_baseline:
                cells.append("not run" if name == "one-line" else f"{baseline_seconds(path):.1f} s")
            figures.row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--only", choices=LOGS, action="append")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    report(Figures(), options.megabytes, options.only or LOGS, with_baseline=not options.no_baseline)


if __name__ == "__main__":
    main()
