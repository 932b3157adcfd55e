"""Times in a log. vLLM prints neither year nor zone, so both are ignored everywhere."""

import contextlib
import re
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import product

MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
DAY = timedelta(days=1).total_seconds()

_STAMP = re.compile(r"(?:\d{4}[-/])?(\d\d|[A-Z][a-z]{2})[-/ ] ?(\d\d?)[T ](\d\d):(\d\d):(\d\d)")
_LEAP_YEAR = 2000  # every date has a place in it
_ORIGIN = datetime(_LEAP_YEAR - 1, 12, 31)
_YEARS = range(_LEAP_YEAR - 1, _LEAP_YEAR + 3)  # a leap year and a common one, each with its neighbours


@lru_cache(maxsize=64)
def seconds(stamp: str) -> float | None:
    """A place in the year, for ordering. Subtract two only with `elapsed`."""
    if not (match := _STAMP.match(stamp)):
        return None
    name, day, hour, minute, second = match.groups()
    try:
        month = MONTHS.index(name) + 1 if name in MONTHS else int(name)
        return (datetime(_LEAP_YEAR, month, int(day), int(hour), int(minute), int(second)) - _ORIGIN).total_seconds()
    except ValueError:
        return None


def elapsed(start: float, end: float) -> float:
    """The shortest reading: New Year may lie between the two, and 29 February may not. Negative if `end` is earlier."""
    if abs(end - start) < DAY / 2:
        return end - start
    readings = ((last - first).total_seconds() for first, last in product(_in_each_year(start), _in_each_year(end)))
    return min(readings, key=abs, default=end - start)


def as_stamp(place: float) -> str:
    """As vLLM prints it."""
    return f"{_ORIGIN + timedelta(seconds=place):%m-%d %H:%M:%S}"


def _in_each_year(place: float) -> list[datetime]:
    moments = []
    for year in _YEARS:
        with contextlib.suppress(ValueError, OverflowError):  # 29 February, or a number that is no time
            moments.append((_ORIGIN + timedelta(seconds=place)).replace(year=year))
    return moments
