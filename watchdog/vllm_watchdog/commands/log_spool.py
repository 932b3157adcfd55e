"""Holds a log's lines while they are put in order, in a nameless temporary file once they outgrow a small cache."""

import re
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_watchdog.logs.decoding import shorten

_CACHE_KIB = 1024
_CHUNK = 64 * 1024


class SpooledLine(NamedTuple):
    time: int | None
    record: int
    line: int  # in the file
    source: str
    text: str


class LogSpool:
    """Sorts lines on disk. Its methods raise sqlite3.Error where the disk is full."""

    def __init__(self, lines: Iterable[SpooledLine]) -> None:
        self._db = sqlite3.connect("")
        weakref.finalize(self, self._db.close)
        self._db.executescript(
            f"PRAGMA cache_size = -{_CACHE_KIB}; PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;"
            "CREATE TABLE lines (time, record, line, source, text)"
        )
        rows = ((*line[:3], _encoded(line.source[:200]), shorten(_encoded(line.text))) for line in lines)
        self._db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", rows)
        self._order = "rowid"

    def chunks(self, order: str, *, names_sources: bool = False) -> Iterator[bytes]:
        """Sorts at once, and gives the text. `order` is SQL over a line's fields and `rowid`, its place among them."""
        self._order = order
        return self._joined(self._db.execute(f"SELECT source, text FROM lines ORDER BY {order}"), names_sources)

    def line_in_file(self, number: int) -> int | None:
        """The file's number for a line that `chunks` gave, counted from 1."""
        # With a LIMIT, SQLite would hold all the lines before it in memory.
        lines = self._db.execute(f"SELECT line FROM lines ORDER BY {self._order}")
        return next((line for count, (line,) in enumerate(lines, 1) if count == number), None)

    def _joined(self, rows: Iterable[tuple[bytes, bytes]], names_sources: bool) -> Iterator[bytes]:
        chunk = bytearray()
        for source, text in rows:
            if names_sources and source:
                chunk += b"[pod/%b] " % re.sub(rb"[^\w./-]", b"-", source)  # as kubectl logs --prefix does
            chunk += text + b"\n"
            if len(chunk) >= _CHUNK:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")  # JSON can spell half of a surrogate pair
