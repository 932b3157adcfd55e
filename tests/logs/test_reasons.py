import pytest

from tests.logs.reading import (
    ILLEGAL,
    PEER_LOST,
    engine_start,
    error,
    recorded,
    started,
    stats,
    times_out,
    verdict_of,
    worker_dies,
    worker_raises,
)
from vllm_watchdog.logs.events import without_annotations


def raises(rank, exception="KeyError: 3"):
    return worker_raises(f"Worker_TP{rank} pid={8 + rank}", exception)


@pytest.mark.parametrize(
    ("log", "witness", "ranks", "words"),
    [
        (worker_dies(1), "log_deaths", (1,), "first process whose death"),
        (worker_dies(0) + worker_dies(1), "log_deaths", (), "Several processes died"),
        (times_out(0, 7) + times_out(1, 6), "log_collectives", (1,), "behind"),
        (times_out(0, 7), "log_collectives", (1,), "did not report"),
        (times_out(0, 7) + times_out(1, 7), "log_collectives", (), "no single rank"),
        (raises(0, PEER_LOST), "log_deaths", (), "only the consequences"),
        (raises(0, "RuntimeError: NCCL error: unhandled system error"), "log_waits", (), "waiting for another"),
        (raises(1, "ModuleNotFoundError: No module named 'x'"), "log_shared_fault", (), "every rank"),
        (
            [
                "(Worker_TP1 pid=9) INFO 01-02 03:00:00 [a.py:1] Starting to load model",
                "NVRM: Xid (PCI:0000:3b:00): 48, pid=9",
            ],
            "log_message",
            (1,),
            "itself names",
        ),
        (raises(1), "log_printers", (1,), "only process"),
        (raises(0) + raises(1), "log_printers", (), "More than one"),
        (["Fatal Python error: Segmentation fault", *worker_dies(1, -11)], "log_next_death", (1,), "died next"),
    ],
)
def test_a_witness_says_why_a_name_is_given_or_withheld(log, witness, ranks, words):
    incident = verdict_of([*started(), *log]).incident
    (testimony,) = incident.witnesses
    assert (testimony.witness, testimony.stance, testimony.ranks) == (witness, "names" if ranks else "abstains", ranks)
    assert ((incident.culprit.rank,) if incident.culprit else ()) == ranks
    assert words in incident.culprit_reason


@pytest.mark.parametrize(
    ("log", "rule"),
    [
        (recorded("rank-raises"), "logged_failure"),
        ([*started(), *[stats(0, 2)] * 3], "log_standstill"),
        ([*engine_start(), "NVRM: Xid (PCI:0000:3b:00): 31, MMU Fault"], "lone_error"),
        (recorded("weights-never-open"), "unfinished_start"),
    ],
    ids=range(4),
)
def test_the_incident_names_the_rule_that_fired(log, rule):
    incident = verdict_of(log).incident
    assert (incident.rule, incident.culprit_reason) == (rule, incident.witnesses[0].reason)


def test_the_logs_own_words_come_back_from_annotated_evidence():
    illegal = f"(anonymous) {ILLEGAL}"
    log = [*started(), *error([illegal] * 2), *raises(0, PEER_LOST) * 2, *raises(1)]
    texts = [evidence.text for evidence in verdict_of(log).incident.evidence]
    assert texts == [
        f"{illegal} [2 times]",
        f"(consequence, rank 0) {PEER_LOST} [2 times]",
        "(also, rank 1) KeyError: 3",
    ]
    assert list(map(without_annotations, texts)) == [illegal, PEER_LOST, "KeyError: 3"]
