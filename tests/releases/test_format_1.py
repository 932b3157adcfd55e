"""`format-1/` is what a46ca18 stored of faults in real vLLM, with paths shortened. Every later release must open it."""

import json
from pathlib import Path

import pytest

from tests.support.bundles import edited, packed
from tests.support.programs import bundle_files, cli
from vllm_watchdog.diagnosis.replay import agree, replay
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.reports.report import render_report
from vllm_watchdog.storage.saved_bundle import SavedBundle
from vllm_watchdog.storage.state_folder import StateFolder

FOLDER = Path(__file__).with_name("format-1")
FAULTS = {
    "hang": ("engine_stall", 1),
    "crash": ("worker_died", 1),
    "log-failure": ("engine_exception", 1),
    "startup-hang": ("weight_load_hang", None),
    "group": ("engine_stall", 1),
}
BUNDLES = {str(path.relative_to(FOLDER)): path for path in sorted(FOLDER.rglob("*.tar.gz"))}
[HANG] = FOLDER.glob("hang/incidents/*.tar.gz")

each_bundle = pytest.mark.parametrize("path", BUNDLES.values(), ids=BUNDLES)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", FAULTS)
def test_a_state_folders_record_is_listed_with_every_field(name):
    store = StateFolder(FOLDER / name)
    [record], [path] = store.load(), FOLDER.glob(f"{name}/incidents/*.json")
    assert (record.incident.kind, record.incident.culprit and record.incident.culprit.rank) == FAULTS[name]
    assert record.incident.digest() == record.incident.fingerprint
    assert store.has_bundle(record.incident.id)
    assert holds(json.loads(to_json(record)), json.loads(path.read_text()))


@each_bundle
def test_a_bundle_opens_with_every_field_and_observation_and_still_makes_a_report(path):
    capture, files = SavedBundle(path).capture(), bundle_files(path.read_bytes())
    stored, opened = json.loads(files["capture.json"]), json.loads(to_json(capture))
    ticks = json.loads(files["replay.json"])["ticks"]
    assert not any(tick["seen"].pop("platform_faults") for tick in ticks)
    assert holds(opened, {**stored, "recording": {"ticks": ticks}})
    assert capture.verdict.incident.kind in render_report(capture)


@each_bundle
def test_diagnose_gives_the_stored_verdict_and_todays_rules_agree(path):
    done, bundle = cli("diagnose", "--json", path), SavedBundle(path)
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout) == json.loads(bundle_files(path.read_bytes())["verdict.json"])
    assert agree(replay(bundle.recording(), bundle.verdict()), bundle.verdict())


def test_an_anonymized_copy_is_in_todays_format_and_keeps_the_verdict(tmp_path):
    cli("anonymize", FOLDER / "group/later.tar.gz", "--output", tmp_path / "copy.tar.gz").check_returncode()
    done = cli("diagnose", "--json", tmp_path / "copy.tar.gz")
    culprit = json.loads(done.stdout)["incident"]["culprit"]
    assert (done.returncode, done.stderr, culprit["rank"], culprit["host"][:5]) == (1, "", 1, "host-")


def test_where_todays_rules_differ_the_stored_fault_stands_and_it_says_so(tmp_path):
    path = tmp_path / "bundle.tar.gz"
    path.write_bytes(edited(HANG.read_bytes(), "replay.json", b'"stall_after":20.0', b'"stall_after":60.0'))
    done = cli("diagnose", path)
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["STALLED", "engine_stall"])
    assert "Today's rules would differ" in done.stdout


def test_values_and_fields_from_a_later_release_are_kept(tmp_path):
    def later(data):
        for old, new in [(b'"engine_stall"', b'"gremlins"'), (b'"idle"', b'"dozing"'), (b'"api"', b'"router"')]:
            data = data.replace(old, new)
        return data.replace(b'"gaps":', b'"novelty":1,"gaps":')

    path = tmp_path / "bundle.tar.gz"
    path.write_bytes(packed({name: later(data) for name, data in bundle_files(HANG.read_bytes()).items()}))
    verdict = json.loads(cli("diagnose", "--json", path).stdout)
    assert (verdict["incident"]["kind"], verdict["novelty"], verdict["today"]["state"]) == ("gremlins", 1, "stalled")
    done = cli("diagnose", path)
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["STALLED", "gremlins"])
    copy = cli("anonymize", path, "--output", tmp_path)
    assert (copy.returncode, copy.stderr) == (0, "")
    assert b"gremlins" in bundle_files(Path(copy.stdout.strip()).read_bytes())["report.html"]


@pytest.mark.parametrize(("cause", "field"), [("xid 79", "xids"), ("oom", "oom_kills")])
def test_a_report_that_was_stored_already_judged_becomes_an_observation(tmp_path, cause, field):
    fault = {"cause": cause, "culprit": {"pid": 7}, "evidence": [{"source": "device", "text": "its words"}]}
    path, faults = tmp_path / "bundle.tar.gz", json.dumps([fault]).encode()
    path.write_bytes(edited(HANG.read_bytes(), "replay.json", b'"platform_faults":[]', b'"platform_faults":' + faults))
    [report] = getattr(SavedBundle(path).recording().ticks[0].seen, field)
    assert (report.pid, report.text, getattr(report, "code", 79)) == (7, "its words", 79)
