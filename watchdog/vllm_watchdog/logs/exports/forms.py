"""Recognises an export by its beginning, and reads those that are text with the service's time before each record."""

import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from vllm_watchdog.logs.exports.columns import (
    RECORD_LIMIT,
    AmbiguousError,
    Columns,
    DamageError,
    ExportRecord,
    Row,
    listed,
)
from vllm_watchdog.logs.exports.csv_form import Table, find_table
from vllm_watchdog.logs.exports.json_form import HOLDER, Documents, line_rows
from vllm_watchdog.logs.times import ISO_STAMP, nanoseconds

Form = Callable[[TextIO], Iterator[ExportRecord]]
_Rows = Callable[[TextIO], Iterator[Row | ExportRecord]]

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


def find_form(head: str) -> Form | None:
    """The function that reads this export's records, or None for a plain log. Raises AmbiguousError."""
    if _GCLOUD_YAML.match(head):
        raise AmbiguousError("is gcloud's YAML, which folds and quotes the messages. Read it again with --format=json.")
    lines = head.split("\n")
    objects = [line for line in lines if line.startswith("{") and line.rstrip().endswith("}")]
    if len(objects) * 2 > sum(map(bool, lines)) and not HOLDER.search(objects[0]):
        return _json_lines(head)
    if _DOCUMENT.match(head) and (form := _json_documents(head)):
        return form
    if prefix := find_prefix(lines):
        return lambda file: prefixed_records(text_lines(file), prefix)
    return _table(head, table) if (table := find_table(head)) else None


def text_lines(file: TextIO) -> Iterator[str]:
    while text := file.readline(RECORD_LIMIT):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(RECORD_LIMIT)
        yield text.removesuffix("\n").removesuffix("\r")


def _json_lines(head: str) -> Form | None:
    def rows(file: TextIO) -> Iterator[Row | ExportRecord]:
        return line_rows(text_lines(file))

    sample = _sample(rows, head)
    columns = Columns(sample)
    # What Docker or a JSON formatter writes is the plain log itself, which the reader opens far faster.
    is_dockers = all(
        [name for name in row.fields if "attrs." not in name] == ["log", "stream", "time"] for row in sample
    )
    is_formatters = not columns.has_headers and any(
        row.fields.keys() & {"levelname", "level"} and row.fields.keys() & {"message", "msg"} for row in sample
    )
    return _form(rows, columns) if columns.messages and not is_dockers and not is_formatters else None


def _json_documents(head: str) -> Form | None:
    """The reader of JSON documents that hold records. Not for a pod's description, which reads well as text."""

    def rows(file: TextIO) -> Iterator[Row]:
        return Documents(file).rows()

    sample = _sample(rows, head)
    if any("apiVersion" in row.fields for row in sample):
        return None
    columns = Columns(sample)
    is_list = head.rstrip().endswith("]") or HOLDER.search(head[:400])
    return _form(rows, columns) if columns.messages >= (1 if is_list else _RECORDS_TO_TELL) else None


def _table(head: str, table: Table) -> Form:
    sample = _sample(table.rows, head)
    columns = Columns(sample)
    if sample and not columns.messages:
        raise AmbiguousError(
            f"is a table, and none of its columns is known to hold the log's message: {listed(table.names)}. "
            "Name that column message, or export it too."
        )
    return _form(table.rows, columns)


def _sample(rows: _Rows, head: str) -> list[Row]:
    sample: list[Row] = []
    with contextlib.suppress(DamageError):  # the head ends anywhere
        sample.extend(row for row in islice(rows(io.StringIO(head)), _SAMPLE_ROWS) if isinstance(row, Row))
    return sample


def _form(rows: _Rows, columns: Columns) -> Form:
    def records(file: TextIO) -> Iterator[ExportRecord]:
        return filter(None, (columns.record(row) if isinstance(row, Row) else row for row in rows(file)))

    return records


def find_prefix(lines: Sequence[str]) -> re.Pattern[str] | None:
    for prefix in _PREFIXES:
        if any(map(prefix.match, lines[:_TITLE_LINES])) and sum(map(bool, map(prefix.match, lines))) * 4 > len(lines):
            return prefix
    return None


def prefixed_records(lines: Iterable[str], prefix: re.Pattern[str]) -> Iterator[ExportRecord]:
    """The records of an export as text. It leaves out the title, which repeats the query."""
    last = None
    for number, text in enumerate(lines, 1):
        if start := prefix.match(text):
            source = _SOURCE.search(start.groupdict().get("labels") or "")
            yield (last := ExportRecord(number, start["text"], nanoseconds(start["time"]), source[1] if source else ""))
        elif last:
            yield last._replace(line=number, text=text, continues=True)
