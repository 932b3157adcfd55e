"""The grammar of timestamps, and the arithmetic on them.

vLLM prints neither year nor zone, so a time in a log is a number of seconds into the year. Only an export's own times
are complete, and those are nanoseconds since 1970.
"""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import product

DAY = timedelta(days=1).total_seconds()
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# The forms of a stamp, as parts for other patterns. They capture nothing.
TIME_OF_DAY = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
VLLM_STAMP = rf"(?:\d{{4}}-)?\d\d-\d\d {TIME_OF_DAY}"
ISO_STAMP = rf"\d{{4}}[-/]\d\d[-/]\d\d[T ]{TIME_OF_DAY}(?:Z|[+-]\d\d:?\d\d| UTC)?"
SYSLOG_STAMP = rf"(?:{'|'.join(_MONTHS)}) [ \d]?\d {TIME_OF_DAY}"
# Any of those forms, without its zone.
STAMP = re.compile(
    rf"(?P<to_the_second>(?:(?:\d{{4}}[-/])?(?P<month>\d\d)[-/]|(?P<name>{'|'.join(_MONTHS)})  ?)(?P<day>\d\d?)[T ]"
    r"(?P<clock>\d\d:\d\d:\d\d))(?:[.,](?P<fraction>\d{1,9}))?"
)
_EPOCH = re.compile(r"(\d{10})(\d{3}|\d{6}|\d{9})?(?:\.(\d{1,9})\d*)?")

_LAST_SECOND = 9e9  # later, nanoseconds outgrow 64 bits
_LEAP_YEAR = 2000  # every date has a place in it
_YEAR = 366 * DAY
_ORIGIN = datetime(_LEAP_YEAR - 1, 12, 31)
_YEARS = range(_LEAP_YEAR - 1, _LEAP_YEAR + 3)  # a leap year and a common one, each with its neighbours


@lru_cache(maxsize=64)
def seconds(stamp: str) -> float | None:
    """The whole seconds into the year. Compare or subtract two only with `elapsed` or `in_year_nearest`."""
    if not (found := STAMP.match(stamp)):
        return None
    month = _MONTHS.index(found["name"]) + 1 if found["name"] else int(found["month"])
    hour, minute, second = map(int, found["clock"].split(":"))
    try:
        return (datetime(_LEAP_YEAR, month, int(found["day"]), hour, minute, second) - _ORIGIN).total_seconds()
    except ValueError:
        return None


def nanoseconds(value: object) -> int | None:
    """Since 1970, from ISO 8601 or from a count of seconds, milli-, micro- or nanoseconds."""
    text = str(value).strip()
    if epoch := _EPOCH.fullmatch(text):
        whole, fraction = int(epoch[1]), (epoch[2] or "") + (epoch[3] or "")
    else:
        try:
            when = datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-"))
        except ValueError:
            return None
        if ":" not in text:
            return None  # a day alone orders nothing
        whole = int(when.replace(microsecond=0, tzinfo=when.tzinfo or UTC).timestamp())
        fraction = (stamp["fraction"] if (stamp := STAMP.match(text)) else "") or ""
    return whole * 10**9 + int(fraction[:9].ljust(9, "0")) if 0 <= whole < _LAST_SECOND else None


def in_year_nearest(time: float, other: float) -> float:
    """Moves a time by whole years to within six months of `other`, so that times sort across New Year."""
    return time + _YEAR * round((other - time) / _YEAR)


def elapsed(start: float, end: float) -> float:
    """The seconds from `start` to `end`, at their fewest: New Year may lie between them, and 29 February may not."""
    if abs(end - start) < DAY / 2:
        return end - start
    readings = ((last - first).total_seconds() for first, last in product(_in_each_year(start), _in_each_year(end)))
    return min(readings, key=abs, default=end - start)


def as_stamp(time: float) -> str:
    """A time, as vLLM prints it."""
    return f"{_ORIGIN + timedelta(seconds=time):%m-%d %H:%M:%S}"


def _in_each_year(time: float) -> list[datetime]:
    dates = []
    for year in _YEARS:
        with contextlib.suppress(ValueError, OverflowError):  # 29 February, or a number that is no time
            dates.append((_ORIGIN + timedelta(seconds=time)).replace(year=year))
    return dates
