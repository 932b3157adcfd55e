"""What a running watchdog costs: its processes' CPU, py-spy included, and their memory."""

import time
from typing import NamedTuple

import psutil

from tests.support.programs import Program
from vllm_collectors.system import procfs

SECONDS = 120  # the longest time between two routine samples, so that one round of py-spy is always counted
COLUMNS = ("Share of a core", "PSS", "In an image of its own", "py-spy's peak RSS, on top")


class Usage(NamedTuple):
    cpu_percent: float
    pss_mib: float
    alone_mib: float  # as in an image of its own, where it shares no library with the server
    py_spy_peak_mib: float
    descriptors: int

    def cells(self):
        sizes = self.pss_mib, self.alone_mib, self.py_spy_peak_mib
        return f"{self.cpu_percent:.2f} %", *(f"{size:.0f} MiB" for size in sizes)

    def __str__(self):
        return "{} of a core, {} PSS, {} alone, py-spy peak {} RSS, {} descriptors".format(
            *self.cells(), self.descriptors
        )


def measure(watchdog, seconds):
    lasting = [psutil.Process(watchdog.pid), psutil.Process(watchdog.titled("_main"))]

    def cpu():
        return sum(sum(process.cpu_times()[:4]) for process in lasting)  # with the children that it has reaped

    began, cpu_before = time.monotonic(), cpu()
    peak = _py_spy_peak(lasting[1].pid, until=began + seconds)
    share = (cpu() - cpu_before) / (time.monotonic() - began)
    supervisor, watcher = (process.memory_full_info() for process in lasting)
    sizes = supervisor.pss + watcher.pss, supervisor.uss + watcher.rss, peak
    return Usage(100 * share, *(size / 2**20 for size in sizes), sum(process.num_fds() for process in lasting))


def crowd(folder):
    """2,000 processes that have nothing to do with vLLM."""
    others = Program(["sh", "-c", "for _ in $(seq 2000); do sleep 3600 & done; echo ready; wait"], folder / "crowd.log")
    others.printed("ready")
    return others


def _py_spy_peak(watcher, until):
    """It looks only at new pids, since a search of the watcher's threads would itself keep a core busy."""
    peak, children, last = 0, {}, procfs.last_pid()
    while time.monotonic() < until:
        time.sleep(0.01)
        first, last = last + 1, procfs.last_pid()
        stats = {pid: procfs.stat(pid) for pid in [*children, *range(first, last + 1)]}
        children = {pid: stat for pid, stat in stats.items() if stat and stat.parent == watcher}
        spies = (stat for pid, stat in children.items() if stat.name == "py-spy" and procfs.is_process(pid))
        peak = max(peak, sum(stat.rss for stat in spies))
    return peak
