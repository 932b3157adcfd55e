"""Exports as text, with the service's time on each record's first line."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vllm_watchdog.logs.exports.records import Record
from vllm_watchdog.logs.times import ISO_STAMP, nanoseconds

_PREFIXES = (
    # Grafana's download
    re.compile(rf"(?P<time>\d{{13}})\t(?:{ISO_STAMP}\t)?(?P<text>.*)"),
    # logcli
    re.compile(rf'(?P<time>{ISO_STAMP}) (?P<labels>\{{(?:\w+="(?:[^"\\]|\\.)*+"(?:, )?)*+\}}) *(?P<text>.*)'),
    # Logs Insights' Markdown
    re.compile(rf"\| (?P<time>{ISO_STAMP}) \| (?P<text>.*?)(?: \|)?$"),
    # aws logs get-log-events and filter-log-events, with --output text
    re.compile(r"EVENTS\t(?:\d{20,}\t\d{13}\t[^\t]*|\d{13})\t(?P<text>.*?)(?:\t(?P<time>\d{13}))?$"),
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
            source = _SOURCE.search(start.groupdict().get("labels") or "")
            yield (last := Record(number, start["text"], nanoseconds(start["time"]), source[1] if source else ""))
        elif last:
            yield last._replace(line=number, text=text, continues=True)
