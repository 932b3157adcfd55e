"""A bundle holds observations and a verdict, and no state: today's rules must get from the one to the other."""

import json

import pytest

from tests.diagnosis.world import FIRST_WORKER, World, raised, starting, two_nodes
from tests.support.bundles import edited
from tests.support.programs import bundle_files, cli
from vllm_collectors.observations import Xid
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.evidence.recorder import Recorder
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.storage.bundle import build_bundle

RANK_1 = FIRST_WORKER + 1
FAULTS = {
    "a stall": (World, lambda world: world.show("0.32-rank1-stuck")),
    "a stall of 64 ranks": (lambda: World(64), lambda world: world.show("0.32-rank1-stuck")),
    "a start-up hang": (lambda: starting("0.32-weights-stalled"), lambda world: None),
    "a stopped rank": (World, lambda world: world.change(RANK_1, state="T")),
    "a crash": (World, lambda world: world.end(RANK_1, -9)),
    "an error": (World, lambda world: world.log(raised(RANK_1, "Worker_TP1", "IndexError: out of range"))),
    "an Xid": (World, lambda world: world.observe(xids=(Xid(life=world.life, code=79, text="Xid", pid=RANK_1),))),
    "a crash on a peer": (lambda: two_nodes()[0], lambda world: world.peers["b"].end(RANK_1, -9)),
}


def recorded(world):
    recorder = Recorder(world.limits)
    world.listeners.append(recorder.record)
    return recorder


def bundle_of(fault, seconds_later=0):
    build, inject = FAULTS[fault]
    recorder = recorded(world := build())
    inject(world.run(80))
    world.seconds_to_incident()
    world.run(seconds_later)
    return build_bundle(Capture(at=world.now, verdict=world.verdict, recording=recorder.recording())).data


@pytest.mark.parametrize("seconds_later", [0, 200])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_recorded_observations_lead_to_the_verdict_however_long_ago_the_fault_began(fault, seconds_later):
    assert json.loads(bundle_files(bundle_of(fault, seconds_later))["replay.json"])["is_enough"]


def test_diagnose_gives_the_stored_verdict_and_says_when_todays_rules_would_differ(tmp_path):
    data, path = bundle_of("a stall"), tmp_path / "bundle.tar.gz"
    stored = json.loads(bundle_files(data)["verdict.json"])
    path.write_bytes(data)
    same = cli("diagnose", "--json", path)
    assert (same.returncode, json.loads(same.stdout), same.stderr) == (1, stored, "")

    path.write_bytes(edited(data, "replay.json", b'"stall_after":20.0', b'"stall_after":60.0'))
    other = cli("diagnose", "--json", path)
    printed = json.loads(other.stdout)
    assert (printed.pop("today")["state"], printed, other.returncode) == ("suspect", stored, 1)
    assert "Today's rules would differ: no incident" in other.stderr
    assert "Today's rules would differ" in cli("diagnose", path).stdout


def test_a_flood_of_log_lines_leaves_the_recording_bounded():
    recorder = recorded(world := World())
    for _ in range(400):
        world.log("INFO 12-25 10:00:00 [default_loader.py:1] Loading weights took 1.00 seconds\n" * 20)
        world.tick()
    assert len(to_json(recorder.recording())) < 3_000_000
    assert sum(len(tick.seen.log_events) for tick in recorder.recording().earlier) <= 1000
