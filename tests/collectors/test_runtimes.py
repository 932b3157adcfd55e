import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from tests.support.waiting import wait_for
from vllm_collectors.observations import Life, Runtime
from vllm_collectors.processes import runtimes
from vllm_collectors.system import procfs

LOADS_WHEN_TOLD = "import mmap, sys; file = open(input(), 'r+b'); held = mmap.mmap(file.fileno(), 0); input()"


@pytest.mark.parametrize(
    ("paths", "runtime"),
    [
        (["/usr/lib/libcuda.so.570.86.15"], Runtime.CUDA),
        (["/usr/lib/libze_loader.so.1", "/usr/lib/libcuda.so.1 (deleted)"], Runtime.CUDA),
        (["/opt/rocm/lib/libamdhip64.so.6"], Runtime.HIP),
        (["/cuda/lib64/stubs/libcuda.so", "/lib/libcudart.so.12", "/lib/libtorch_cuda.so"], Runtime.CPU),
    ],
)
def test_only_a_drivers_library_names_the_runtime(paths, runtime):
    maps = "".join(f"7f00-7f01 r-xp 00000000 08:01 42    {path}\n" for path in paths)
    assert runtimes.runtime_in(maps.encode()) is runtime


def test_a_driver_that_loads_late_is_seen(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("a library")
    with subprocess.Popen([sys.executable, "-c", LOADS_WHEN_TOLD], stdin=subprocess.PIPE, text=True) as child:
        known, life = runtimes.Runtimes(), Life(child.pid, 0)
        assert wait_for(lambda: known.of(life, procfs.stat(child.pid)), "a first look") is Runtime.CPU
        print(tmp_path / "libcuda.so.1", file=child.stdin, flush=True)
        wait_for(lambda: known.of(life, procfs.stat(child.pid)) is Runtime.CUDA, "the driver")
        child.kill()


def test_maps_that_block_cost_only_their_own_answer(monkeypatch):
    released, asked = threading.Event(), []

    def read_maps(pid):
        asked.append(pid)
        return b"\n" if pid != 1 or released.wait(60) else None

    monkeypatch.setattr(runtimes, "read_maps", read_maps)
    known, stat = runtimes.Runtimes(), replace(procfs.stat(os.getpid()), state="S")
    assert known.of(Life(3, 0), replace(stat, state="D")) is None
    wait_for(lambda: known.of(Life(1, 0), stat) is None and known.of(Life(2, 0), stat) and 1 in asked, "an answer")
    assert (asked.count(1), asked.count(3)) == (1, 0)
    released.set()
