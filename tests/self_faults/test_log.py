"""The log is rotated, sits on a dead mount, or floods."""

import json
import os
import signal
import time

from tests.self_faults.vigil import IS_REAL_TIME, OPTIONS, answering, frozen, problem, turns, undisturbed
from tests.support.mounts import throttled_mount
from tests.support.waiting import wait_for

CHATTER = b"host:1:2 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x7f recvbuff 0x7f count 4096\n"
FLOOD_BYTES_PER_SECOND = 50_000_000


def append(log, data):
    with log.open("ab") as file:
        file.write(data)


def culprit(watchdog):
    return (watchdog.status()["incident"] or {}).get("culprit")


def assert_is_followed(watchdog, log, line):
    append(log, line + b"\n")
    wait_for(lambda: any(line in data for name, data in watchdog.dump().items() if "logs/" in name), repr(line))


def test_a_log_is_followed_through_rotation_truncation_and_deletion(tmp_path, busy, watch):
    log = tmp_path / "given.log"
    watchdog = watch(busy, *OPTIONS, "--log", log)
    with undisturbed(watchdog, busy):
        assert_is_followed(watchdog, log, b"before anything happened")
        log.rename(tmp_path / "given.log.1")
        assert_is_followed(watchdog, log, b"after the rotation")
        log.write_bytes(b"")
        assert_is_followed(watchdog, log, b"after the truncation")
        log.unlink()
        assert str(log) in problem(watchdog, "log")
        assert_is_followed(watchdog, log, b"after the deletion")


def test_with_the_log_on_a_dead_mount_it_says_so_and_still_names_a_stuck_rank(tmp_path, busy, cleanup, watch):
    (source := tmp_path / "logs").mkdir()
    (source / "given.log").touch()
    mount = cleanup(throttled_mount(source, tmp_path, 1000))
    watchdog = watch(busy, *OPTIONS, "--log", mount.path / "given.log")
    assert_is_followed(watchdog, source / "given.log", b"while the mount lived")
    os.kill(mount.daemon, signal.SIGSTOP)
    try:
        with undisturbed(watchdog, busy):
            assert "dead mount" in problem(watchdog, "log")
            watchdog.dump()
        (busy.faults / "rank1").touch()
        assert wait_for(lambda: culprit(watchdog), "a culprit")["rank"] == 1
    finally:
        os.kill(mount.daemon, signal.SIGCONT)
    assert_is_followed(watchdog, source / "given.log", b"when the mount was back")


def test_a_log_that_comes_back_with_its_mount_brings_no_old_fault(tmp_path, server, watch):
    (source := tmp_path / "logs").mkdir()
    (source / "given.log").write_text("[rank1]: RuntimeError: CUDA error: an illegal memory access was encountered\n")
    with throttled_mount(source, tmp_path, 1000) as mount:
        watchdog = watch(server, *OPTIONS, "--log", mount.path / "given.log")
        turns(watchdog, 2)
        assert_is_followed(watchdog, source / "given.log", b"while the mount lived")
        os.kill(mount.daemon, signal.SIGKILL)
        assert "bug" not in problem(watchdog, "log")
    with throttled_mount(source, tmp_path, 1000), answering(watchdog):
        assert_is_followed(watchdog, source / "given.log", b"when the mount was back")
        turns(watchdog, 4)
    assert watchdog.incidents() == []


def test_a_flood_is_skipped_and_the_bundle_says_so(busy, watch):
    watchdog = watch(busy, *OPTIONS)
    watchdog.reaches("serving")
    with frozen(watchdog):  # so that it falls behind on any machine
        append(busy.log, CHATTER * 500_000)
    with undisturbed(watchdog, busy):
        wait_for(lambda: watchdog.metric("log_skipped_bytes_total") > 30e6, "the skip")
    assert json.loads(watchdog.dump()["manifest.json"])["skipped_log_bytes"] > 30e6


def test_a_stuck_rank_is_named_amid_a_lasting_flood(busy, watch):
    def flood_until(is_done):
        began, tenths = time.monotonic(), 0
        while not is_done(tenths / 10):
            append(busy.log, CHATTER * (FLOOD_BYTES_PER_SECOND // 10 // len(CHATTER)))
            tenths += 1
            time.sleep(max(0, began + tenths / 10 - time.monotonic()))
        return f"{tenths / 10 * FLOOD_BYTES_PER_SECOND / 1e6:.0f} MB in {time.monotonic() - began:.1f} s"

    watchdog = watch(busy, *OPTIONS)
    watchdog.reaches("serving")
    try:
        with undisturbed(watchdog, busy):
            print("while serving:", flood_until(lambda seconds: seconds >= (30 if IS_REAL_TIME else 2)))
        (busy.faults / "rank1").touch()
        print("to name the rank:", flood_until(lambda seconds: culprit(watchdog) or seconds > 60))
        print(f"skipped: {watchdog.metric('log_skipped_bytes_total') / 1e6:.0f} MB")
        assert culprit(watchdog)["rank"] == 1
    finally:
        busy.log.write_bytes(b"")
