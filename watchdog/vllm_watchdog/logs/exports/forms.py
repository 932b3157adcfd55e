"""Recognises an export by its beginning, and reads those that are text with the service's time before each record."""

import contextlib
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from vllm_watchdog.logs.exports.columns import (
    AmbiguousError,
    Columns,
    DamageError,
    ExportRecord,
    Row,
    listed,
    text_lines,
)
from vllm_watchdog.logs.exports.csv_form import find_table
from vllm_watchdog.logs.exports.json_form import HOLDER, Documents, line_rows
from vllm_watchdog.logs.times import ISO_STAMP, nanoseconds

Records = Iterator[ExportRecord]

_DOCUMENT = re.compile(r'\s*(?:\[\s*(?:[{\["])|\{\s*")')
_GCLOUD_YAML = re.compile(r"---\r?\n(?:.*\n){0,60}?(?:text|json)Payload:")
_SAMPLE_ROWS = 500
_RECORDS_TO_TELL = 3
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


def read_export(head: str, file: TextIO) -> Records | None:
    """The records of a file that begins with `head`, read as they are asked for. None for a plain log.

    Raises AmbiguousError.
    """
    if _GCLOUD_YAML.match(head):
        raise AmbiguousError("is gcloud's YAML, which folds and quotes the messages. Read it again with --format=json.")
    lines = head.split("\n")
    objects = [line for line in lines if line.startswith("{") and line.rstrip().endswith("}")]
    if len(objects) * 2 > sum(map(bool, lines)) and not HOLDER.search(objects[0]):
        return _json_lines(head, file)
    if _DOCUMENT.match(head) and (records := _json_documents(head, file)):
        return records
    for prefix in _PREFIXES:
        if any(map(prefix.match, lines[:_TITLE_LINES])) and sum(map(bool, map(prefix.match, lines))) * 4 > len(lines):
            return _prefixed(file, prefix)
    return _table(head, file)


def _json_lines(head: str, file: TextIO) -> Records | None:
    sample = _sample(line_rows(io.StringIO(head)))
    columns = Columns(sample)
    # What Docker or a JSON formatter writes is the plain log itself, which the reader opens far faster.
    is_dockers = all(
        [name for name in row.fields if "attrs." not in name] == ["log", "stream", "time"] for row in sample
    )
    is_formatters = not columns.has_headers and any(
        row.fields.keys() & {"levelname", "level"} and row.fields.keys() & {"message", "msg"} for row in sample
    )
    return columns.records(line_rows(file)) if columns.messages and not is_dockers and not is_formatters else None


def _json_documents(head: str, file: TextIO) -> Records | None:
    """The records that JSON documents hold. Not for a pod's description, which reads well as text."""
    sample = _sample(Documents(io.StringIO(head)).rows())
    if any("apiVersion" in row.fields for row in sample):
        return None
    columns = Columns(sample)
    is_list = head.rstrip().endswith("]") or HOLDER.search(head[:400])
    return columns.records(Documents(file).rows()) if columns.messages >= (1 if is_list else _RECORDS_TO_TELL) else None


def _table(head: str, file: TextIO) -> Records | None:
    if not (table := find_table(head)):
        return None
    sample = _sample(table.rows(io.StringIO(head)))
    columns = Columns(sample)
    if sample and not columns.messages:
        raise AmbiguousError(
            f"is a table, and none of its columns is known to hold the log's message: {listed(table.names)}. "
            "Name that column message, or export it too."
        )
    return columns.records(table.rows(file))


def _sample(rows: Iterator[Row | ExportRecord]) -> list[Row]:
    sample: list[Row] = []
    with contextlib.suppress(DamageError):  # the head ends anywhere
        sample.extend(row for row in islice(rows, _SAMPLE_ROWS) if isinstance(row, Row))
    return sample


def _prefixed(file: TextIO, prefix: re.Pattern[str]) -> Records:
    """The records of an export as text. It leaves out the title, which repeats the query."""
    last = None
    for number, text in enumerate(text_lines(file), 1):
        if start := prefix.match(text):
            source = _SOURCE.search(start.groupdict().get("labels") or "")
            yield (last := ExportRecord(number, start["text"], nanoseconds(start["time"]), source[1] if source else ""))
        elif last:
            yield last._replace(line=number, text=text, continues=True)
