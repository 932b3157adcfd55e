"""What every form of export is read into."""

from typing import Any, NamedTuple

RECORD_LIMIT = 4 << 20  # characters; the services' own limits are 1 MB or less


class Row(NamedTuple):
    """A record with the service's own fields, under names such as `jsonPayload.message`."""

    line: int  # where it begins in the file
    fields: dict[str, Any]


class ExportRecord(NamedTuple):
    line: int
    text: str
    time: int | None = None  # the service's, in nanoseconds
    source: str = ""  # a pod, a stream or a host
    continues: bool = False  # it is a further line of the record before it


class AmbiguousError(Exception):
    """Reading on would be a guess. The message follows the file's name, and says what to do."""


class DamageError(Exception):
    """The records so far are good, and the rest cannot be read."""
