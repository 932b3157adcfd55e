import gzip
import io
import json
import re
import tarfile
from dataclasses import replace

import pytest

from tests.evidence.captures import everywhere, hang
from tests.support.programs import bundle_files, cli
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence import bundle, replay
from vllm_watchdog.evidence.bundle import FORMAT_VERSION, build_bundle
from vllm_watchdog.evidence.capture import LogExcerpt
from vllm_watchdog.evidence.replay import is_bundle, read_capture, replay_bundle

GOOD = build_bundle(hang()).data


def repacked(changes, folders=("",)):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, data in {**bundle_files(GOOD), **changes}.items():
            for folder in folders if data is not None else ():
                info = tarfile.TarInfo(folder + name)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bundle.tar.gz"


def test_a_bundle_lists_its_files_and_gives_its_capture_back(path):
    files = bundle_files(GOOD)
    assert json.loads(files["manifest.json"])["files"] == list(files)[1:]
    assert files["report.md"].startswith(b"# vLLM is stalled")
    assert b"<h1>vLLM is stalled</h1>" in files["report.html"]
    path.write_bytes(GOOD)
    assert read_capture(path) == hang()


@pytest.mark.parametrize("text", ["../../up", "/etc/passwd", "-rf \x1b[2J\n", "..", "C:\\x", "ü" * 300])
def test_outside_text_makes_only_plain_archive_names(text):
    for name in bundle_files(build_bundle(everywhere(text)).data):
        assert re.fullmatch(r"((stacks|logs|attachments)/)?\w[\w.-]{0,99}", name, re.ASCII)


def test_logs_of_the_same_name_are_all_kept():
    logs = LogExcerpt("/a/vllm.log", "one"), LogExcerpt("/b/vllm.log", "two")
    files = bundle_files(build_bundle(replace(hang(), logs=logs)).data)
    assert [content for name, content in files.items() if name.startswith("logs/")] == [b"one", b"two"]


def test_a_page_that_cannot_be_rendered_costs_no_evidence(monkeypatch):
    monkeypatch.setattr(bundle, "render_page", lambda capture: 1 / 0)
    files = bundle_files(build_bundle(hang()).data)
    assert b"watchdog bug" in files["report.html"]
    assert files["verdict.json"] == bundle_files(GOOD)["verdict.json"]


FORMS = {
    "unzipped": gzip.decompress(GOOD),
    "packed from inside": repacked({}, ["./"]),
    "packed with its folder": repacked({}, ["tmp/hang/"]),
    "with an attachment named like a part": repacked({"attachments/manifest.json": b"?"}),
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_a_bundle_opens_as_browsers_and_people_pass_it_on(tmp_path, data):
    (path := tmp_path / "download").write_bytes(data)
    assert is_bundle(path)
    assert read_capture(path) == hang()


REFUSALS = {
    "empty": (b"", "is damaged"),
    "cut short": (GOOD[: len(GOOD) // 2], "is damaged"),
    "no checksum": (GOOD[:-8], "is damaged"),
    "wrong checksum": (GOOD[:-8] + bytes(8), "is damaged"),
    "an error page": (b'{"detail": "There is no such incident."}', "is damaged"),
    "not an archive": (gzip.compress(b"some text\n" * 100), "is damaged"),
    "another archive": (repacked({"manifest.json": None}), "is not a watchdog bundle"),
    "unzipped and cut short": (gzip.decompress(GOOD)[:600], "is damaged"),
    "two in one": (repacked({}, ["a/", "b/"]), "holds 2 bundles"),
    "bad verdict": (repacked({"verdict.json": b'{"state": "fine"}'}), "its verdict.json is not valid"),
    "deep replay": (repacked({"replay.json": b"[" * 100_000}), "its replay.json is not valid"),
    "newer": (repacked({"manifest.json": b'{"format_version": %d}' % (FORMAT_VERSION + 1)}), "Upgrade"),
    "newer and unlike": (repacked({"manifest.json": b'{"format_version": 99, "files": {"a": 1}}'}), "Upgrade"),
}


@pytest.mark.parametrize(("data", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_bundle_is_refused_with_its_reason(path, data, words):
    path.write_bytes(data)
    with pytest.raises(WatchdogError, match=words):
        replay_bundle(path)


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        ("MAX_UNPACKED_BYTES", {"logs/big.log": bytes(2 << 20)}),
        ("_MAX_PART_BYTES", {"replay.json": bytes(2 << 20)}),
        ("MAX_UNPACKED_BYTES", {"n" * (2 << 20): b""}),
    ],
    ids=["in all", "one part", "a header"],
)
def test_an_oversized_bundle_is_refused(path, monkeypatch, limit, changes):
    monkeypatch.setattr(replay, limit, 1 << 20)
    path.write_bytes(repacked(changes))
    with pytest.raises(WatchdogError, match="more than a bundle can hold"):
        replay_bundle(path)


def test_a_replay_that_the_rules_cannot_follow_is_refused(path):
    table = {"at": 1, "life": {"pid": 1, "start_ticks": 1}, "processes": [{"pid": 1}]}
    ticks = [{"now": 1, "seen": {"tables": [table]}}]
    path.write_bytes(repacked({"replay.json": json.dumps({"memory": {}, "ticks": ticks}).encode()}))
    assert replay_bundle(path).processes[0].pid == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "step", lambda *_: 1 / 0)
        with pytest.raises(WatchdogError, match="cannot be replayed"):
            replay_bundle(path)


def test_nothing_is_extracted_from_a_good_bundle_or_a_bad_one(tmp_path):
    folder = tmp_path / "inner"
    folder.mkdir()
    path, data = folder / "bundle.tar.gz", repacked({"../escaped": b"x", str(tmp_path / "absolute"): b"x"})
    path.write_bytes(data)
    assert cli("diagnose", path, cwd=folder).returncode == 1
    path.write_bytes(data[:-20])
    for command in ("diagnose", "anonymize"):
        refused = cli(command, path, cwd=folder)
        assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert sorted(tmp_path.rglob("*")) == [folder, path]
