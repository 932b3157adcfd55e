"""`format-1/` is the state folder of a real hang, with its paths shortened. Every later release must open it."""

import json
from pathlib import Path

from tests.support.programs import bundle_files
from vllm_watchdog.codec import to_json
from vllm_watchdog.evidence.replay import read_capture, replay_bundle
from vllm_watchdog.evidence.report import render_report
from vllm_watchdog.evidence.store import Store

FOLDER = Path(__file__).with_name("format-1") / "hang"
[BUNDLE] = FOLDER.glob("incidents/*.tar.gz")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_its_record_is_listed_with_every_field():
    [record] = Store(FOLDER).load()
    assert Store(FOLDER).bundle_path(record.incident.id) == BUNDLE
    assert holds(json.loads(to_json(record)), json.loads(next(FOLDER.glob("incidents/*.json")).read_text()))


def test_its_bundle_opens_with_every_field_and_still_makes_a_report():
    capture = read_capture(BUNDLE)
    files = bundle_files(BUNDLE.read_bytes())
    stored = {**json.loads(files["capture.json"]), "recording": json.loads(files["replay.json"])}
    assert holds(json.loads(to_json(capture)), stored)
    assert "rank_fault.py" in render_report(capture)


def test_its_bundle_replays_to_the_same_fault():
    verdict = replay_bundle(BUNDLE)
    assert (verdict.state, verdict.incident.kind, verdict.incident.culprit.rank) == ("stalled", "engine_stall", 1)
