"""The watchdog loses time, or the system's clock steps."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.self_faults.vigil import IS_REAL_TIME, OPTIONS, frozen, turns, undisturbed
from tests.support.waiting import wait_for

DAY = 86_400


def test_a_frozen_watchdog_raises_no_alarm_when_it_thaws(busy, watch):
    watchdog = watch(busy, *OPTIONS)
    watchdog.reaches("serving")
    with frozen(watchdog):
        time.sleep(60 if IS_REAL_TIME else 8)
    with undisturbed(watchdog, busy):
        turns(watchdog, 3)


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_a_step_of_the_clock_is_no_stall_and_the_alerts_timestamps_follow_it(tmp_path, busy, watch, step):
    def seconds_ago(name):  # as an alert rule reckons it
        return abs(time.time() + step - watchdog.metric(f"{name}_timestamp_seconds"))

    (link := tmp_path / "step").symlink_to("0")
    env = {"PYTHONPATH": str(Path(__file__).with_name("stepping_clock")), "CLOCK_STEP": str(link)}
    watchdog = watch(busy, *OPTIONS, env=env)
    watchdog.reaches("serving")
    with undisturbed(watchdog, busy):
        (tmp_path / "next").symlink_to(str(step))
        (tmp_path / "next").rename(link)
        turns(watchdog, 3)
        assert max(seconds_ago("loop"), seconds_ago("last_progress")) < 120
    os.kill(busy.titled("VLLM::Worker_TP1"), signal.SIGKILL)
    wait_for(watchdog.incidents, "the crash")
    assert seconds_ago("last_incident") < 120
