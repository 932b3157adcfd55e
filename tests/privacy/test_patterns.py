import re
import subprocess
import sys
import time

import pytest

from tests.logs import savings
from tests.logs.reading import diagnose_logs, started, worker_raises
from vllm_watchdog.privacy.redaction import Redactor

SLOW = "(?:a|aa)+$"
BAIT = "a" * 60 + "!"


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+@\w+\.\w+",
        "(?:foo|bar)+",
        r"(o)\1",
        "id-{e}",
        "{d}",
        "[[:x:]]",
        r"\d{,2}7",
        "(?#[)[fb]a",
        r"\N{DIGIT SEVEN}",
    ],
)
def test_a_pattern_removes_what_re_would_match(pattern):
    text = "ann@mail.example foobar id-{e} {d} x] 1237"
    assert Redactor([pattern]).line(text) == re.sub(pattern, "[removed]", text) != text


def test_a_line_that_takes_too_long_is_removed_whole_and_the_pattern_is_not_quoted():
    redactor = Redactor(["rack", SLOW])
    assert (redactor.line("rack 7"), redactor.problem) == ("[removed] 7", None)
    assert redactor.line(f"key {BAIT}\nrack 8") == "[removed]\n[removed] 8"
    assert redactor.problem.startswith("--redact pattern number 2 took too long")
    assert SLOW not in redactor.problem


def test_a_flood_of_slow_lines_costs_little_more_than_one():
    redactor, began = Redactor([SLOW]), time.process_time()
    assert {redactor.line(BAIT) for _ in range(1000)} == {"[removed]"}
    assert time.process_time() - began < 2


def test_diagnose_lists_slow_patterns_as_gaps_and_still_finds_the_fault(tmp_path):
    entry = f'id = "slow"\nkind = "device_error"\nphrases = "link "\npattern = "{SLOW}"\nsample = "link a"'
    (tmp_path / "own.toml").write_text(f"[[signature]]\n{entry}")
    log = [*started(), f"link {BAIT}", *worker_raises("Worker_TP1 pid=9", f"KeyError: {BAIT}")]
    (tmp_path / "a.log").write_bytes(savings.plain(log))
    verdict = diagnose_logs([tmp_path / "a.log"], [tmp_path / "own.toml"], [SLOW])
    assert (verdict.incident.kind, verdict.incident.evidence[0].text) == ("engine_exception", "[removed]")
    assert [gap.source for gap in verdict.gaps] == ["signatures", "redact"]
    assert "the signature slow took too long" in verdict.gaps[0].problem


def test_regex_is_not_imported_without_a_users_pattern():
    script = (
        "import sys; from vllm_watchdog.logs.reader import LogReader; "
        "from vllm_watchdog.logs.catalogue import load_catalogue; "
        "LogReader(load_catalogue(), 'a').feed(b'vllm'); print('regex' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"False\n"
