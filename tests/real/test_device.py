"""Real vLLM on the simulated device, with two watchdogs beside it: one with NVML and one without.

To stay short, it meets each rank, order and depth but not each combination. EVERY_CASE=1 runs them all.
"""

import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.real.judging import reported, resolves, standing_by, stays, stays_quiet
from tests.real.vllm import FAULT_CODE, Vllm
from tests.recordings.recorded import RecordedWatchdog
from tests.support.blame import blaming_only, readings
from tests.support.device.board import DEEP, Board, build_libraries, without_nvml
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

# Kernels and collectives alternate, so an odd depth leaves a stuck kernel's victims outside the collective.
SHALLOW = 5
STALL_AFTER, WITHIN, RESTART_AFTER = 6, 12, 12
OPTIONS = ("--stall-after", f"{STALL_AFTER}s", "--restart-after", f"{RESTART_AFTER}s", "--restart-dry-run")
SMALL_BATCHES = ("--max-num-batched-tokens", "8", "--no-enable-prefix-caching")
ORDERS, DEPTHS = ("sleep", "spin", "lock"), (DEEP, SHALLOW, SHALLOW + 1)


@dataclass
class Rig:
    server: Vllm
    board: Board
    with_nvml: RecordedWatchdog
    without_nvml: RecordedWatchdog

    @property
    def watchdogs(self):
        return self.with_nvml, self.without_nvml

    def ask(self):
        since = time.time()
        self.server.send_and_forget(tokens=2)
        return since

    def culprit(self, rank):
        index, uuid = self.board.device_of(rank)
        return {"rank": rank, "device": index, "device_uuid": uuid}


def cases(chosen, *axes):
    return list(itertools.product(*axes)) if os.environ.get("EVERY_CASE") else chosen


@pytest.fixture(scope="class")
def started(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("device"), request.cls.ranks
    libraries = build_libraries(folder / "libraries")
    # No rank has the GPU of its own number, and GPU 0 is unused, so a guess is wrong.
    board = Board(folder / "board", libraries, [rank + 1 for rank in range(ranks)])
    environ = {**board.server_environ, "PYTHONPATH": f"{FAULT_CODE}:{Path(__file__).parents[2]}"}
    arguments = (*SMALL_BATCHES, "--worker-extension-cls", "on_device.Nothing")
    with Vllm(folder / "vllm", *arguments, ranks=ranks, env=environ) as server:
        server.wait_until_ready()
        options = ("--pid", server.pid, *OPTIONS)
        with (
            RecordedWatchdog(folder / "with-nvml", *options, env=board.nvml_environ, title=f"device-{ranks}") as one,
            RecordedWatchdog(
                folder / "without-nvml", *options, env=without_nvml(libraries), title=f"device-{ranks}-no-nvml"
            ) as other,
        ):
            yield Rig(server, board, one, other)


def show_traffic(rig, watchdog):
    def has_traffic():
        found = readings(watchdog)
        return len(found) == len(rig.board.gpu_of_rank) and all(gpu and gpu["memory_traffic"] for gpu in found.values())

    with rig.server.load(tokens=8):
        wait_for(has_traffic, lambda: f"memory traffic in {watchdog.status()}")
    rig.server.complete().raise_for_status()


@pytest.fixture(scope="class")
def warm(started):
    show_traffic(started, started.with_nvml)
    return started


@pytest.fixture
def rig(warm):
    warm.board.set_up()
    for watchdog in warm.watchdogs:
        watchdog.reaches("idle")
    return warm


def check_stuck_host(rig, rank, order, depth):
    rig.board.set_up(queue_depth=depth)
    with blaming_only(rank, *rig.watchdogs, never_side="device" if order == "lock" else None):
        with rig.server.fault(f"rank{rank}", order):
            stall = {"since": rig.ask(), "within": WITHIN, "kind": "engine_stall"}
            seen = reported(rig.with_nvml, **stall, side="host", **rig.culprit(rank))
            # A sleep or a spin may be a poll of the device, so without NVML only a lock has to be named.
            guessed = reported(rig.without_nvml, **stall, **{"side": "host", "rank": rank} if order == "lock" else {})
            utilisation = {each: gpu["utilisation"] for each, gpu in readings(rig.with_nvml).items()}
            assert utilisation == {each: 0 if each == rank else 100 for each in range(len(rig.board.gpu_of_rank))}
        resolves(rig.with_nvml, seen)
        resolves(rig.without_nvml, guessed)


def check_endless_kernel(rig, rank, depth):
    rig.board.set_up(queue_depth=depth)
    with blaming_only(rank, *rig.watchdogs, never_side="host"):
        with rig.board.endless_kernel(rank):
            stall = {"since": rig.ask(), "within": WITHIN, "kind": "engine_stall"}
            incidents = [reported(rig.with_nvml, **stall, side="device"), reported(rig.without_nvml, **stall)]
            # Without readings, a host that spins at a launch is only probably waiting for its device.
            wait_for(lambda: "on the devices" in rig.without_nvml.status()["summary"], rig.without_nvml.status)
            stays(rig.with_nvml, incidents[0], 2)
            assert (rig.board.queued(rank) == depth) == (depth != DEEP)
            found = readings(rig.with_nvml).values()
            assert {(gpu["utilisation"], gpu["memory_traffic"]) for gpu in found} == {(100, 0)}
        for watchdog, incident in zip(rig.watchdogs, incidents, strict=True):
            resolves(watchdog, incident)


def check_health(rig, depth):
    before = [watchdog.incident_ids() for watchdog in rig.watchdogs]
    rig.board.set_up(queue_depth=depth)
    with rig.server.load(clients=2, tokens=20):
        stays_quiet(rig.with_nvml, STALL_AFTER + 2, shows="serving")
    # 100 steps of 12 kernels: the device's pace makes it outlast --stall-after on any machine.
    rig.board.set_up(queue_depth=depth, kernel_milliseconds=8)
    began = time.monotonic()
    rig.server.complete(prompt=list(range(100, 900)), tokens=1).raise_for_status()
    assert time.monotonic() - began > STALL_AFTER + 2
    rig.with_nvml.reaches("idle")
    stays_quiet(rig.with_nvml, STALL_AFTER + 2, only={"idle"})
    assert [watchdog.incident_ids() for watchdog in rig.watchdogs] == before


def check_auto(rig, watch):
    watchdog = watch(rig.server, "--stall-after", "auto", env=rig.board.nvml_environ)
    watchdog.reaches("idle")
    rig.server.complete(tokens=1000).raise_for_status()
    with blaming_only(1, watchdog), standing_by(*rig.watchdogs):
        for slow_work in (rig.board.long_kernel(1), rig.server.fault("rank1", "compute")):
            with slow_work:
                rig.ask()
                stays_quiet(watchdog, 10)
            watchdog.reaches("idle")
        for fault in (
            rig.server.fault("rank1", "sleep"),
            rig.server.fault("rank1", "spin"),
            rig.board.endless_kernel(1),
        ):
            with fault:
                incident = reported(watchdog, since=rig.ask(), within=6, kind="engine_stall")
            resolves(watchdog, incident)


def check_fallen_gpu(rig, rank):
    """An Xid counts for the rest of the server's life, so this comes last."""

    def dry_runs(watchdog):
        return watchdog.metric("restarts_total", outcome="dry_run")

    before = [dry_runs(watchdog) for watchdog in rig.watchdogs]
    with blaming_only(rank, *rig.watchdogs), standing_by(rig.without_nvml), rig.board.endless_kernel(rank):
        since = rig.ask()
        rig.board.report_xid(rank, 13)
        reported(rig.with_nvml, since=since, within=WITHIN, cause="xid 13", is_last_word=False)
        rig.board.report_xid(rank, 79)
        incident = reported(rig.with_nvml, since=since, within=WITHIN, kind="hardware_fault", **rig.culprit(rank))
        # The watchdog that cannot see the Xid shows when a restart would be due.
        wait_for(lambda: dry_runs(rig.without_nvml) > before[1], "a restart to be due")
        stays(rig.with_nvml, incident, 3)
        assert dry_runs(rig.with_nvml) == before[0]


class TestTwoRanks:
    ranks = 2

    def test_each_rank_has_its_gpu_and_a_lack_of_nvml_is_a_gap(self, rig):
        found = {rank: (gpu["index"], gpu["uuid"]) for rank, gpu in readings(rig.with_nvml).items()}
        assert found == {rank: rig.board.device_of(rank) for rank in range(self.ranks)}
        assert rig.with_nvml.status()["gaps"] == []
        gaps = wait_for(lambda: rig.without_nvml.status()["gaps"], "a gap")  # NVML is looked for every few seconds
        assert [gap["source"] for gap in gaps] == ["nvml"]

    @pytest.mark.parametrize(
        ("rank", "order", "depth"),
        cases([(0, "lock", SHALLOW), (0, "sleep", DEEP), (1, "spin", SHALLOW)], range(ranks), ORDERS, DEPTHS),
    )
    def test_a_stuck_host_is_named(self, rig, rank, order, depth):
        check_stuck_host(rig, rank, order, depth)

    @pytest.mark.parametrize(("rank", "depth"), cases([(1, SHALLOW), (0, DEEP)], range(ranks), DEPTHS))
    def test_an_endless_kernel_is_a_stall_on_the_devices(self, rig, rank, depth):
        check_endless_kernel(rig, rank, depth)

    def test_a_stuck_host_is_named_with_default_settings(self, rig, watch):
        watchdog = watch(rig.server, env=rig.board.nvml_environ)
        watchdog.reaches("idle")
        with blaming_only(1, watchdog, *rig.watchdogs), standing_by(*rig.watchdogs):
            with rig.server.fault("rank1", "sleep"):
                stall = {"since": rig.ask(), "within": 25, "kind": "engine_stall"}
                incident = reported(watchdog, **stall, side="host", **rig.culprit(1))
            resolves(watchdog, incident)

    def test_a_long_kernel_with_memory_traffic_is_no_incident(self, rig):
        # Without NVML it cannot be told from an endless one.
        with blaming_only(1, rig.without_nvml), standing_by(rig.without_nvml), rig.board.long_kernel(1):
            rig.ask()
            stays_quiet(rig.with_nvml, WITHIN)
            assert rig.board.queued(1)

    def test_traffic_a_long_prefill_and_idleness_are_no_incident(self, rig):
        check_health(rig, DEEP)

    def test_auto_lets_slow_work_be_and_catches_a_standstill_in_six_seconds(self, rig, watch):
        check_auto(rig, watch)

    def test_a_fallen_gpu_is_a_hardware_fault_and_gets_no_restart(self, rig):
        check_fallen_gpu(rig, 1)


class TestThreeRanks:
    ranks = 3

    @pytest.mark.parametrize(
        ("rank", "order", "depth"),
        cases([(0, "spin", DEEP), (1, "sleep", SHALLOW), (2, "lock", DEEP)], range(ranks), ORDERS, DEPTHS),
    )
    def test_a_stuck_host_is_named(self, rig, rank, order, depth):
        check_stuck_host(rig, rank, order, depth)

    # At an even depth the stuck kernel's own host is the odd one out.
    @pytest.mark.parametrize(
        ("rank", "depth"), cases([(0, SHALLOW), (1, SHALLOW + 1), (2, DEEP)], range(ranks), DEPTHS)
    )
    def test_an_endless_kernel_is_a_stall_on_the_devices(self, rig, rank, depth):
        check_endless_kernel(rig, rank, depth)

    def test_traffic_a_long_prefill_and_idleness_are_no_incident(self, rig):
        check_health(rig, SHALLOW)

    def test_each_hang_just_after_another_takes_no_longer(self, rig, watch):
        watchdog = watch(rig.server, env=rig.board.nvml_environ)
        watchdog.reaches("idle")
        for rank in (1, 2, 0):
            with standing_by(*rig.watchdogs), rig.server.fault(f"rank{rank}", "sleep"):
                incident = reported(watchdog, since=rig.ask(), within=25, kind="engine_stall", rank=rank)
            resolves(watchdog, incident)

    def test_a_fallen_gpu_is_a_hardware_fault_and_gets_no_restart(self, rig):
        check_fallen_gpu(rig, 2)
