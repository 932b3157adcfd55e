"""The types that every form of export is read into."""

from typing import Any, NamedTuple

RECORD_LIMIT = 4 << 20  # characters; the services' own limits are 1 MB or less


class Row(NamedTuple):
    """One record with all the service's fields, under names such as `jsonPayload.message`."""

    line: int  # where it begins in the file
    fields: dict[str, Any]


class ExportRecord(NamedTuple):
    """One record's message, time and source."""

    line: int
    text: str
    time: int | None = None  # the service's, in nanoseconds
    source: str = ""  # a pod, a stream or a host
    continues: bool = False  # it is a further line of the record before it


class AmbiguousError(Exception):
    """The export can be read in more than one way. The message follows the file's name, and says what to do."""


class DamageError(Exception):
    """The export is cut off or malformed. The records before that are good."""
