"""Exports as text, in which each record begins with the service's time: Grafana's download, and logcli's output."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vllm_watchdog.logs.exports.records import Record, nanoseconds

_ISO = r"\d{4}-\d\d-\d\d[T ][\d:.]{8,18}(?:Z|[+-]\d\d:\d\d)?"
_PREFIXES = (
    re.compile(rf"(?P<time>\d{{13}})\t(?:{_ISO}\t)?"),
    re.compile(rf'(?P<time>{_ISO}) (?P<labels>\{{(?:\w+="(?:[^"\\]|\\.)*+"(?:, )?)*+\}})(?: +|$)'),
)
_SOURCE = re.compile(r'\b(?:pod|pod_name|host|hostname)="([^"]*)"')
_TITLE_LINES = 12


def find_prefix(lines: Sequence[str]) -> re.Pattern[str] | None:
    for prefix in _PREFIXES:
        if any(map(prefix.match, lines[:_TITLE_LINES])) and sum(map(bool, map(prefix.match, lines))) * 4 > len(lines):
            return prefix
    return None


def prefixed_records(lines: Iterable[str], prefix: re.Pattern[str]) -> Iterator[Record]:
    """Leaves out the title, which repeats the query."""
    last = None
    for number, text in enumerate(lines, 1):
        if start := prefix.match(text):
            source = _SOURCE.search(start[0])
            yield (last := Record(number, text[start.end() :], nanoseconds(start["time"]), source[1] if source else ""))
        elif last:
            yield last._replace(line=number, text=text, continues=True)
