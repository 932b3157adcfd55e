"""What every form of export is read into."""

import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

RECORD_LIMIT = 4 << 20  # characters; the services' own limits are 1 MB or less

_EPOCH = re.compile(r"(\d{10})(\d{3}|\d{6}|\d{9})?(?:\.(\d{1,9})\d*)?")
_FRACTION = re.compile(r":\d\d[.,](\d{1,9})")
_LAST_SECOND = 9e9  # later, nanoseconds outgrow 64 bits


class Row(NamedTuple):
    """A record with the service's own fields, under names such as `jsonPayload.message`."""

    line: int  # where it begins in the file
    fields: dict[str, Any]


class Record(NamedTuple):
    line: int
    text: str
    time: int | None = None  # the service's, in nanoseconds
    source: str = ""  # a pod, a stream or a host
    continues: bool = False  # it is a further line of the record before it


class AmbiguousError(Exception):
    """Reading on would be a guess. The message follows the file's name, and says what to do."""


class DamageError(Exception):
    """The records so far are good, and the rest cannot be read."""


def nanoseconds(value: object) -> int | None:
    """From ISO 8601, or from seconds, milli-, micro- or nanoseconds since 1970."""
    text = str(value).strip()
    if epoch := _EPOCH.fullmatch(text):
        whole, fraction = int(epoch[1]), (epoch[2] or "") + (epoch[3] or "")
    else:
        try:
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        except ValueError:
            return None
        if ":" not in text:
            return None  # a day alone orders nothing
        whole = int(moment.replace(microsecond=0, tzinfo=moment.tzinfo or UTC).timestamp())
        fraction = digits[1] if (digits := _FRACTION.search(text)) else ""
    return whole * 10**9 + int(fraction[:9].ljust(9, "0")) if 0 <= whole < _LAST_SECOND else None
