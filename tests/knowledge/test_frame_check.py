import zipfile

import pytest

from checks.frames import DATA_FILES, EXPECTED, check
from vllm_watchdog.knowledge.data_files import read_toml

CORE = """
raise SystemExit("never imported")
class Engine:
    def step(self):
        def inner(): ...
if True:
    async def loop(): ...
"""
KNOWN = 'library_paths = ["torch/"]\nlibrary_names = ["download"]\nolder_releases = ["old_step"]'


@pytest.fixture
def run(tmp_path):
    def run(patterns, file="vllm/engine/core.py", source=CORE):
        with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
            wheel.writestr(file, source)
        (tmp_path / "data.toml").write_text(f"step = {patterns}")
        (tmp_path / "known.toml").write_text(KNOWN)
        return check(tmp_path / "a.whl", [tmp_path / "data.toml"], tmp_path / "known.toml")

    return run


def test_names_that_are_present_or_another_librarys_are_not_listed(run, capsys):
    present = ["step", "Engine.step", "inner", "lo*@engine/", "*@core.py", "loop>step"]
    assert run([*present, "wait@torch/cuda/", "download"]) == 0
    assert capsys.readouterr().out == "Kept for older releases: 0\nNewly lost: 0\n"


def test_a_name_kept_for_an_older_release_is_listed_and_passes(run, capsys):
    assert run(["old_step"]) == 0
    assert capsys.readouterr().out == "Kept for older releases: 1\n  data.toml, step: old_step\nNewly lost: 0\n"


@pytest.mark.parametrize("pattern", ["gone", "step@worker.py", "*@worker.py", "loop>gone", "Engine", "Worker.step"])
def test_a_newly_lost_name_fails(run, capsys, pattern):
    assert run(["step", pattern]) == 1
    assert f"Newly lost: 1\n  data.toml, step: {pattern}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wheel", "words"), [({"file": "other/a.py"}, "no sources under vllm/"), ({"source": "def ("}, "newer Python")]
)
def test_a_wheel_that_cannot_be_checked_is_refused(run, capsys, wheel, words):
    assert run(["step"], **wheel) == 2
    assert words in capsys.readouterr().err


def test_a_missing_wheel_is_refused(tmp_path, capsys):
    assert check(tmp_path / "a.whl") == 2
    assert "pip download" in capsys.readouterr().err


def test_every_exception_is_a_pattern_that_we_have():
    ours = {pattern for path in DATA_FILES for patterns in read_toml(path).values() for pattern in patterns}
    expected = read_toml(EXPECTED)
    assert {*expected["library_names"], *expected["older_releases"]} - ours == set()
