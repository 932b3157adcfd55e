from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.logs import savings
from tests.logs.reading import diagnose_logs, record, started, stats, verdict_of, worker_raises
from vllm_watchdog.knowledge.names import LineRole
from vllm_watchdog.logs.events import LogEvent, in_time_order
from vllm_watchdog.logs.times import DAY, elapsed, nanoseconds, seconds


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("02-28 23:59:55", "03-01 00:00:05", 10),
        ("02-28 23:59:55", "02-29 00:00:05", 10),
        ("02-29 23:59:55", "03-01 00:00:05", 10),
        ("02-28 12:00:00", "02-29 12:00:00", DAY),
        ("12-31 23:59:55", "Jan  1 00:00:05", 10),
        ("06-01 00:00:00", "2026-06-04T00:00:00Z", 3 * DAY),
    ],
)
def test_the_time_between_two_stamps_is_the_shortest_reading(start, end, expected):
    assert (elapsed(seconds(start), seconds(end)), elapsed(seconds(end), seconds(start))) == (expected, -expected)


@pytest.mark.parametrize("stamp", ["00-00 00:00:00", "02-30 00:00:00", "Foo 12 00:00:00", "01-02 25:00:00", ""])
def test_what_is_no_date_has_no_time(stamp):
    assert seconds(stamp) is None


@pytest.mark.parametrize(("day", "next_day"), [("02-28", "03-01"), ("12-31", "01-01")])
@pytest.mark.parametrize(("until", "state"), [("00:00:05", "suspect"), ("00:02:00", "stalled")])
def test_a_standstill_across_midnight_lasts_as_long_as_it_did(day, next_day, until, state):
    log = [
        *started(),
        stats(0, 2, at="23:59:55").replace("01-02", day),
        record("Hello", at=until).replace("01-02", next_day),
    ]
    assert verdict_of(log).state == state


@pytest.mark.parametrize(
    "stamp", ["01-02 03:04:05", "2026-01-02T03:04:05.25Z", "2026/01/02 03:04:05", "Jan  2 03:04:05"]
)
def test_each_form_of_a_stamp_gives_the_same_time(stamp):
    assert seconds(stamp) == 2 * DAY + 3 * 3600 + 4 * 60 + 5


@pytest.mark.parametrize("time", ["2026-01-02T05:04:05.25+02:00", "2026/01/02 03:04:05,250 UTC", 1767323045250])
def test_each_form_of_an_exports_time_gives_the_same_nanoseconds(time):
    assert nanoseconds(time) == 1767323045_250_000_000


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_across_new_year_the_rank_that_failed_first_is_named(tmp_path, names):
    first = worker_raises("Worker_TP1 pid=9", "KeyError: 3", at="23:59:58")
    later = worker_raises("Worker_TP0 pid=8", "ValueError: 4", at="00:00:03")
    for name, day, lines in zip(names, ("12-31", "01-01"), ([*started(), *first], later), strict=True):
        (tmp_path / name).write_bytes(savings.plain(line.replace("01-02", day) for line in lines))
    assert diagnose_logs([tmp_path]).incident.culprit.rank == 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dates(), st.lists(st.tuples(st.integers(1, 24 * 40), st.booleans()), max_size=30))
def test_two_logs_merge_in_their_true_order_from_any_day_on(day, steps):
    when, logs = datetime(2023 + day.year % 4, day.month, min(day.day, 28)), ([], [])
    in_turn = [step for gap, first in steps for step in ((gap, first), (1, not first))]
    for line, (hours, which) in enumerate(in_turn):
        when += timedelta(hours=hours)
        logs[which].append(LogEvent(role=LineRole.FACT, source="", line=line, time=seconds(f"{when:%m-%d %X}")))
    assert [event.line for event in in_time_order(logs)] == list(range(2 * len(steps)))
