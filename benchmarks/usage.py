"""What a running watchdog costs: its processes' CPU, py-spy included, and their memory."""

import contextlib
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Usage:
    cpu_percent: float
    pss_mib: float
    alone_mib: float  # as in an image of its own, where it shares no library with the server
    py_spy_peak_mib: float
    descriptors: int

    def __str__(self):
        memory = (
            f"{self.pss_mib:.0f} MiB PSS, {self.alone_mib:.0f} alone, py-spy peak {self.py_spy_peak_mib:.0f} MiB RSS"
        )
        return f"{self.cpu_percent:.2f} % of a core, {memory}, {self.descriptors} descriptors"


def measure(watchdog, seconds):
    lasting = [psutil.Process(watchdog.pid), psutil.Process(watchdog.titled("_main"))]

    def cpu():
        return sum(sum(process.cpu_times()[:4]) for process in lasting)  # with the children that it has reaped

    began, cpu_before, peak = time.monotonic(), cpu(), 0
    while time.monotonic() - began < seconds:
        peak = max(peak, _py_spy_rss(lasting[1].pid))
        time.sleep(0.02)
    share = (cpu() - cpu_before) / (time.monotonic() - began)
    supervisor, watcher = (process.memory_full_info() for process in lasting)
    sizes = supervisor.pss + watcher.pss, supervisor.uss + watcher.rss, peak
    return Usage(100 * share, *(size / 2**20 for size in sizes), sum(process.num_fds() for process in lasting))


def _py_spy_rss(watcher):
    total = 0
    with contextlib.suppress(OSError, psutil.Error):
        for thread in psutil.Process(watcher).threads():
            with open(f"/proc/{watcher}/task/{thread.id}/children") as children:
                found = (psutil.Process(int(pid)) for pid in children.read().split())
                total += sum(child.memory_info().rss for child in found if child.name() == "py-spy")
    return total
