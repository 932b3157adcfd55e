import os
import re
import time

import pytest

from tests.real import weights
from tests.real.judging import caught, reported, resolves, stays
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

ALLOWANCE = 20
IMPATIENT = ("--startup-stall-after", f"{ALLOWANCE}s")


def line_time(server, text):
    def is_there():
        has_ended = server.process.poll() is not None
        assert text in server.output() or not has_ended, server.output()[-3000:]
        return text in server.output()

    wait_for(is_there, lambda: f"{text!r} in:\n{server.output()[-3000:]}", 300)
    return time.time()


def caught_loading(server, watchdog):
    """The stall begins shortly after this line, when the model has been built."""
    since = line_time(server, "Starting to load model")
    incident = caught(watchdog, "weight_load_hang", within=10 + ALLOWANCE + 5, since=since)
    assert incident["began_at"] - since < 10
    assert incident["opened_at"] - incident["began_at"] <= ALLOWANCE + 5
    return incident


def test_weights_that_never_open_are_named(watched, tmp_path):
    model = weights.never_opening(tmp_path)
    server, watchdog = watched(model=model, watch_options=IMPATIENT, is_ready=False)
    incident = caught_loading(server, watchdog)
    assert str(model / "model.safetensors") in incident["summary"]
    stays(watchdog, incident, 15)


def test_stalled_weights_are_an_incident_and_slow_ones_are_not(tmp_path, cleanup, watched):
    mount = cleanup(weights.throttled(tmp_path))
    server, watchdog = watched(model=mount.path, watch_options=IMPATIENT, is_ready=False)
    incident = caught_loading(server, watchdog)
    assert str(mount.path / "model.safetensors") in incident["summary"]
    mount.pace.write_text("5")
    slow_since = time.time()
    watchdog.reaches("starting")
    assert line_time(server, "Loading weights took") - slow_since > 2 * ALLOWANCE
    server.wait_until_ready()
    resolves(watchdog, incident)
    assert len(watchdog.incidents()) == 1


def test_a_held_download_lock_is_named_with_its_holder(watched, tmp_path):
    with weights.download_lock_held(tmp_path) as (lock, online):
        server, watchdog = watched("--download-dir", tmp_path, watch_options=IMPATIENT, is_ready=False, **online)
        incident = caught_loading(server, watchdog)
    assert f"Process {os.getpid()} holds the lock {lock}" in incident["summary"]


def test_a_bad_interface_is_a_network_fault(watched):
    server, watchdog = watched(env={"GLOO_SOCKET_IFNAME": "nope0"}, is_ready=False)
    since = line_time(server, "Unable to find address for")
    # The watchdog may read that line a moment before the test does.
    incident = reported(watchdog, since=since - 1, within=1 + 5, kind="network_config")
    assert re.search(r"nope0.*\blo\b", " ".join(incident["advice"]))
    server.process.wait(120)
    assert watchdog.reaches("crashed")["incident"]["kind"] == "network_config"
    assert len(watchdog.incidents()) == 1
