import pytest

from tests.logs.reading import record, started, stats, verdict_of
from vllm_watchdog.logs.times import DAY, elapsed, seconds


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
