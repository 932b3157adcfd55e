"""What a46ca18 (`format-1/`) and 5b3a5cd (`format-2/`) stored of faults in real vLLM. Later code must open it whole."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.bundles import edited, packed
from tests.support.node import NodeAgent
from tests.support.private import in_private
from tests.support.programs import Watchdog, bundle_files, cli
from vllm_watchdog.diagnosis.replay import agree, replay
from vllm_watchdog.plumbing.codec import to_json
from vllm_watchdog.reports.report import render_report
from vllm_watchdog.storage.saved_bundle import SavedBundle
from vllm_watchdog.storage.state_folder import StateFolder

HERE = Path(__file__).parent
# Each state folder's one incident: its kind, its rank, and whether it has ended.
FAULTS = {
    "format-1/hang": ("engine_stall", 1, True),
    "format-1/crash": ("worker_died", 1, False),
    "format-1/log-failure": ("engine_exception", 1, False),
    "format-1/startup-hang": ("weight_load_hang", None, False),
    "format-1/group": ("engine_stall", 1, False),
    "format-2/hang": ("engine_stall", 1, True),
    "format-2/crash": ("worker_died", 1, False),
    "format-2/log-failure": ("engine_exception", 1, False),
    "format-2/startup-hang": ("weight_load_hang", None, False),
    "format-2/group": ("engine_stall", 1, False),
    "format-2/node/servers/host_44721": ("engine_stall", 1, True),
    "format-2/node/servers/host_38641": ("worker_died", 1, False),
}
BUNDLES = {str(path.relative_to(HERE)): path for path in sorted(HERE.glob("format-*/**/*.tar.gz"))}
[HANG] = HERE.glob("format-1/hang/incidents/*.tar.gz")

each_bundle = pytest.mark.parametrize("path", BUNDLES.values(), ids=BUNDLES)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", FAULTS)
def test_a_state_folders_record_is_listed_with_every_field(name):
    store = StateFolder(HERE / name)
    [record], [path] = store.load(), HERE.glob(f"{name}/incidents/*.json")
    incident = record.incident
    assert (incident.kind, incident.culprit and incident.culprit.rank, bool(incident.resolved_at)) == FAULTS[name]
    assert record.incident.digest() == record.incident.fingerprint
    assert store.has_bundle(record.incident.id)
    assert holds(json.loads(to_json(record)), json.loads(path.read_text()))


@each_bundle
def test_a_bundle_opens_with_every_field_and_observation_and_still_makes_a_report(path):
    capture, files = SavedBundle(path).capture(), bundle_files(path.read_bytes())
    stored, opened = json.loads(files["capture.json"]), json.loads(to_json(capture))
    recording = json.loads(files["replay.json"])
    if path.is_relative_to(HERE / "format-1"):  # the rest of its recording is upgraded as it is read
        assert not any(tick["seen"].pop("platform_faults") for tick in recording["ticks"])
        recording = {"ticks": recording["ticks"]}
    assert holds(opened, {**stored, "recording": recording})
    assert capture.verdict.incident.kind in render_report(capture)


@each_bundle
def test_diagnose_gives_the_stored_verdict_and_todays_rules_agree(path):
    done, bundle = cli("diagnose", "--json", path), SavedBundle(path)
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout) == json.loads(bundle_files(path.read_bytes())["verdict.json"])
    assert agree(replay(bundle.recording(), bundle.verdict()), bundle.verdict())


def check_served(watchdog, prefix, name):
    [path] = HERE.glob(f"{name}/incidents/*.json")
    stored = json.loads(path.read_text())["incident"]
    [listed] = watchdog.get(f"{prefix}/incidents").raise_for_status().json()
    # One that was open may be ended now that its server has gone.
    changing = () if stored["resolved_at"] else ("resolved_at", "end_was_seen", "history")
    assert holds(listed, {key: value for key, value in stored.items() if key not in changing})
    assert holds(listed["history"][: len(stored["history"])], stored["history"])
    assert watchdog.dump(f"{prefix}/incidents/{stored['id']}/dump") == bundle_files(
        path.with_suffix(".tar.gz").read_bytes()
    )
    assert stored["kind"] in watchdog.get(f"{prefix}/incidents/{stored['id']}/report").text


@pytest.mark.live
@in_private
def test_watch_and_node_serve_the_incidents_of_a_released_state_folder(tmp_path):
    for name in ("hang", "crash", "node"):
        shutil.copytree(HERE / "format-2" / name, tmp_path / name / "state")
    for name in ("hang", "crash"):
        with Watchdog(tmp_path / name) as watchdog:
            check_served(watchdog, "", f"format-2/{name}")
    with NodeAgent(tmp_path / "node") as agent:
        for folder in HERE.glob("format-2/node/servers/*"):
            check_served(agent, f"/servers/{folder.name}", folder.relative_to(HERE))


def test_an_anonymized_copy_is_in_todays_format_and_keeps_the_verdict(tmp_path):
    cli("anonymize", HERE / "format-1/group/later.tar.gz", "--output", tmp_path / "copy.tar.gz").check_returncode()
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
