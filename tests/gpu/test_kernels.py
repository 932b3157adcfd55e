"""The watchdog's verdicts and NVML's readings, while kernels misbehave."""

import functools
import shutil
import subprocess

import pytest

from tests.gpu.records import stack_of
from tests.real.judging import reported, stays_quiet
from tests.support.blame import blaming_only, readings
from tests.support.programs import bundle_files
from tests.support.waiting import wait_for

pytestmark = pytest.mark.live

BUSY, QUIET = range(90, 101), range(3)  # percent


def check_readings(scene, *, utilisation, memory_traffic):
    direct = scene.gpu.read()
    assert direct["utilisation"] in utilisation
    assert direct["memory_traffic"] in memory_traffic

    def agrees():
        shown = readings(scene.watchdog)[0]
        return shown and shown["utilisation"] in utilisation and shown["memory_traffic"] in memory_traffic and shown

    shown = wait_for(agrees, lambda: f"{direct} in {scene.watchdog.status()}", 15)
    assert (shown["index"], shown["uuid"]) == (direct["index"], direct["uuid"])
    assert shown["power_watts"] == pytest.approx(direct["power_watts"], rel=0.5)


def check_stack(scene, text, option):
    dump = functools.partial(stack_of, scene.server.workers[0], option)
    wait_for(lambda: text in dump(), lambda: f"{text!r} in:\n{dump()}", 10)


def lone_rank(scene):
    return {"rank": 0, "device": scene.gpu.read()["index"], "device_uuid": scene.gpu.uuid}


@pytest.mark.parametrize(
    ("order", "frame", "native_frame"),
    [("spin", "synchronize", "Synchronize"), ("fill_queue", "launch_small", "LaunchKernel")],
    ids=["synchronizing", "full_queue"],
)
def test_a_stuck_kernel_is_a_stall_on_the_device(serving, order, frame, native_frame):
    scene = serving()
    with scene.fault({0: order}) as timing:
        with blaming_only(0, scene.watchdog, never_side="host"):
            reported(scene.watchdog, **timing, kind="engine_stall", side="device", **lone_rank(scene))
            check_readings(scene, utilisation=BUSY, memory_traffic=QUIET)
        check_stack(scene, f"{frame} (", "--nonblocking")
        check_stack(scene, native_frame, "--native")
    scene.watchdog.reaches("serving")


def test_a_stuck_host_leaves_its_gpu_idle(serving):
    scene = serving()
    with scene.fault({0: "lock"}) as timing, blaming_only(0, scene.watchdog, never_side="device"):
        reported(scene.watchdog, **timing, kind="engine_stall", side="host", **lone_rank(scene))
        check_readings(scene, utilisation=QUIET, memory_traffic=QUIET)


def test_a_long_kernel_with_memory_traffic_is_no_incident(serving):
    scene = serving("--stall-after", "6s")  # time for a reading to arrive, even on a busy machine
    with scene.fault({0: "move_memory"}):
        stays_quiet(scene.watchdog, 9)
        check_readings(scene, utilisation=BUSY, memory_traffic=range(10, 101))
        check_stack(scene, "synchronize (", "--nonblocking")


def test_an_illegal_access_is_named(serving):
    scene = serving()
    with scene.fault({0: "write_astray"}) as timing:
        reported(scene.watchdog, **timing, kind="illegal_memory_access", rank=0)
        scene.server.printed("an illegal memory access was encountered")


def test_a_core_dump_is_asked_for_and_the_server_survives_it(serving, tmp_path):
    environ = {
        "CUDA_ENABLE_USER_TRIGGERED_COREDUMP": "1",
        "CUDA_COREDUMP_GENERATION_FLAGS": "skip_abort,skip_global_memory,skip_shared_memory,skip_local_memory",
        "CUDA_COREDUMP_PIPE": str(tmp_path / "pipe_%p"),
        "CUDA_COREDUMP_FILE": str(tmp_path / "core_%p"),
    }
    scene = serving("--cuda-core-dump", env=environ)
    dump = tmp_path / f"core_{scene.server.workers[0]}"

    def bundle_with_its_path():
        files = bundle_files(scene.watchdog.saved_bundle().read_bytes())
        return files if any(dump.name.encode() in data for data in files.values()) else None

    with scene.fault({0: "spin"}) as timing:
        reported(scene.watchdog, **timing, kind="engine_stall", side="device")
        wait_for(lambda: dump.exists() and dump.read_bytes().startswith(b"\x7fELF"), "the core dump", 30)
        files = wait_for(bundle_with_its_path, "the dump's path in the bundle", 30)
        assert not any(b"\x7fELF" in data for data in files.values())
    scene.watchdog.reaches("serving")
    if scene.gpu.is_real and shutil.which("cuda-gdb"):
        argv = ["cuda-gdb", "-batch", "-ex", f"target cudacore {dump}", "-ex", "info cuda kernels"]
        answer = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=30).stdout
        scene.records.keep("cuda-gdb.txt", answer)
        assert "spin_until_deadline" in answer


def test_a_gpu_kept_busy_by_another_rank_does_not_clear_a_stuck_host(serving):
    """Rank 0 spins as it would in a collective: NCCL itself refuses two ranks on one GPU."""
    scene = serving(ranks=2)
    with scene.fault({0: "spin", 1: "lock"}) as timing, blaming_only(1, scene.watchdog):
        reported(scene.watchdog, **timing, kind="engine_stall", side="host", rank=1)
        assert scene.gpu.read()["utilisation"] in BUSY
        shown = [gpu and (gpu["uuid"], gpu["is_shared"]) for gpu in readings(scene.watchdog).values()]
        assert shown == [(scene.gpu.uuid, True)] * 2
