"""Whole logs with labels of their own, through the command's path: no signature's sample is involved."""

import tomllib

import pytest

from tests.logs.reading import EXPECTED, RECORDED, diagnose_logs

WRITTEN = RECORDED.with_name("written")
LABELS = tomllib.loads((WRITTEN / "labels.toml").read_text()) | {
    name: {"kind": kind or "none", "rank": "none" if rank is None else rank}
    for name, (_, kind, rank, _) in EXPECTED.items()
}


@pytest.mark.parametrize("path", sorted([*RECORDED.glob("*.log"), *WRITTEN.glob("*.log")]), ids=lambda path: path.stem)
def test_a_log_gives_its_labelled_kind_and_rank(path):
    verdict, label = diagnose_logs([path]), LABELS[path.stem]
    incident = verdict.incident
    rank = incident.culprit.rank if incident and incident.culprit else None
    found = {"kind": incident.kind if incident else "none", "rank": "none" if rank is None else rank}
    assert {key: found[key] for key in label} == label
    assert verdict.state != "unknown"
