"""A place in a container's timestamped log. Kubernetes resumes only at whole seconds, so each reconnection repeats."""

import functools
import re
from datetime import datetime
from typing import NamedTuple

from vllm_collectors.system.clock import rfc3339

MAX_LINE_BYTES = 256 << 10
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_BILLION = 10**9


class StampedLine(NamedTuple):
    at: float
    text: bytes
    begins_log: bool  # it is the first of another container, or of a rotated file


class LogCursor:
    """Splits each answer into the lines that no earlier one had."""

    def __init__(self) -> None:
        # The newest stamp, and the lines since it came: stdout's and stderr's can be out of order, and many share one.
        self.place = (0, 0)
        self.begin_answer()

    def begin_answer(self) -> None:
        self._resume_at, self._repeats = self.place
        self._has_reached_newest = False
        self._is_first = True
        self._unfinished = b""
        self.complaint: str | None = None  # the kubelet writes its own errors into the answer, without a stamp

    def since_time(self) -> str | None:
        return rfc3339(self.place[0] // _BILLION) if self.place[0] else None

    def has_seen(self, first_bytes: bytes) -> bool:
        parsed = _parse(first_bytes)
        return parsed is not None and parsed[0] <= self.place[0]

    def feed(self, data: bytes) -> list[StampedLine]:
        *whole, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[:MAX_LINE_BYTES]
        return [line for raw in whole if (line := self._line(raw))]

    def finish(self, *, is_whole: bool) -> list[StampedLine]:
        """The last line, if a dead container left it without a newline. One cut by the connection will come again."""
        is_wanted = self._unfinished and (is_whole or _parse(self._unfinished) is None)
        return self.feed(b"\n") if is_wanted else []

    def _line(self, raw: bytes) -> StampedLine | None:
        if (parsed := _parse(raw)) is None:
            self.complaint = raw[:200].decode(errors="replace")
            return None
        stamp, start = parsed
        is_first, self._is_first = self._is_first, False
        if self._repeats and stamp <= self._resume_at:
            self._has_reached_newest |= stamp == self._resume_at
            self._repeats -= self._has_reached_newest
            return None
        self._repeats = 0
        newest, lines = self.place
        self.place = (stamp, 1) if stamp > newest else (newest, lines + 1)
        return StampedLine(stamp / _BILLION, raw[start:MAX_LINE_BYTES] + b"\n", is_first)


def _parse(raw: bytes) -> tuple[int, int] | None:
    """The stamp in nanoseconds, and where the text begins."""
    if not (match := _STAMP.match(raw)) or (seconds := _seconds(match[1] + match[3])) is None:
        return None
    return seconds * _BILLION + int((match[2] or b"").ljust(9, b"0")), match.end()


@functools.lru_cache(8)
def _seconds(text: bytes) -> int | None:
    try:
        return int(datetime.fromisoformat(text.decode()).timestamp())
    except ValueError:
        return None
