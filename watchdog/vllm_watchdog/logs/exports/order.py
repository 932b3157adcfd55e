"""Tells from a log's own lines whether it runs oldest or newest first."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from vllm_watchdog.logs.exports.columns import AmbiguousError, ExportRecord
from vllm_watchdog.logs.times import STAMP, elapsed, seconds

_WRITER = re.compile(r"pid=\d+(?:, ip=[\w.:]+)?|\[rank\d+\]|\"process\": ?\d+")
_HEADING = re.compile(r"\(most recent call (?:last|first)\):\s*$")
# Lines that come in a fixed order: the frames of a native stack, and uvicorn's start and end.
_UVICORN = (
    *("Started server process", "Waiting for application startup", "Application startup complete", ""),
    *("Waiting for application shutdown", "Application shutdown complete", "Finished server process"),
)
_STEP = re.compile(rf"frame #(\d{{1,3}}): |{'|'.join(filter(None, _UVICORN))}")
_MAX_WRITERS = 1024
_LINE_START = 300
_ENOUGH_STEPS = 3  # fewer steps back in time may be excerpts that someone pasted in another order

_ASK_FOR_ORDER = "Export it again oldest first, with each record's time at full precision."


class Order(Enum):
    OLDEST_FIRST = auto()
    NEWEST_LINE_FIRST = auto()
    NEWEST_RECORD_FIRST = auto()  # but each record's own lines in order


@dataclass(slots=True)
class Votes:
    forward: int = 0
    backward: int = 0

    def add(self, step: float) -> None:
        self.forward += step > 0
        self.backward += step < 0

    @property
    def direction(self) -> int:
        """1 or -1 where one side clearly leads, and else 0."""
        return (self.forward > 2 * self.backward) - (self.backward > 2 * self.forward)


@dataclass(slots=True)
class _Writer:
    after_frame: bool = False
    heading: bool | None = None  # the last line was a traceback's heading: whether a frame came before it
    step: int | None = None


class OrderSigns:
    """Counts signs of a log's direction. Processes interleave, so each line is compared with its process's last."""

    def __init__(self) -> None:
        self.clock = Votes()
        self.shape = Votes()
        self._lines = self._stamped_lines = 0
        self._writers: dict[str, _Writer] = {}
        self._times: dict[tuple[str | None, int], float] = {}

    def see(self, text: str, source: str = "") -> bool:
        """Returns whether the line begins with a time."""
        if len(self._writers) > _MAX_WRITERS:
            self.forget()
        name = source + (found[0] if (found := _WRITER.search(text, 0, _LINE_START)) else "")
        stamp = STAMP.search(text, 0, _LINE_START)
        if stamp and (now := seconds(stamp["to_the_second"])) is not None:
            fraction = (stamp["fraction"] or "")[:6]  # runtimes trim the zeros off their nanoseconds
            now += float(f"0.{fraction}")
            # Stamps of two forms may be in two zones. A process's first line is compared with anyone's last.
            form = len(stamp["to_the_second"]) + len(fraction)
            own, anyones = (name, form), (None, form)
            self.clock.add(elapsed(self._times.get(own, self._times.get(anyones, now)), now))
            self._times[own] = self._times[anyones] = now
        self._see_shape(self._writers.get(name) or self._writers.setdefault(name, _Writer()), text)
        is_stamped = bool(stamp and stamp.start() <= 1)
        self._lines += 1
        self._stamped_lines += is_stamped
        return is_stamped

    def forget(self) -> None:
        """Starts afresh: the lines to come are not compared with those so far."""
        for writer in self._writers.values():
            self.shape.backward += writer.heading is True
        self._writers.clear()
        self._times.clear()

    @property
    def direction(self) -> int:
        return self.shape.direction or self.clock.direction

    def text_order(self) -> Order:
        """The order of plain text, which is oldest first unless it shows otherwise. Raises AmbiguousError."""
        self.forget()
        clock, shape = self.clock.direction, self.shape.direction
        if shape < 0 and clock <= 0:
            return Order.NEWEST_LINE_FIRST
        if clock >= 0 or self.clock.backward < (_ENOUGH_STEPS if shape else 2):
            return Order.OLDEST_FIRST
        if self._stamped_lines > self._lines * (0.3 if shape else 0.9):
            return Order.NEWEST_RECORD_FIRST
        if shape or self.clock.backward < _ENOUGH_STEPS:
            but = "its tracebacks run oldest first" if shape else "there are too few to be sure"
            raise AmbiguousError(f"is in an unclear order: its times run newest first, but {but}. {_ASK_FOR_ORDER}")
        return Order.NEWEST_LINE_FIRST

    def _see_shape(self, writer: _Writer, text: str) -> None:
        is_frame = 'File "' in text
        if writer.heading is not None:
            self.shape.add(is_frame - writer.heading)
        writer.heading = writer.after_frame if "most recent call" in text and _HEADING.search(text) else None
        writer.after_frame = is_frame
        if found := _STEP.search(text, 0, _LINE_START):
            step = int(found[1]) if found[1] else 2000 + _UVICORN.index(found[0])
            if writer.step is not None and abs(step - writer.step) == 1:
                self.shape.add(step - writer.step)
            writer.step = step


class RecordOrder:
    """Finds the order of an export's records that share a time, or have none. The rest are sorted by time."""

    def __init__(self) -> None:
        self.count = 0
        self.time: int | None = None  # of the last record, or of the one before it that had a time
        self.has_many_sources = False
        self._source = ""
        self._times = Votes()
        self._ties = OrderSigns()
        self._unseen: ExportRecord | None = None  # most records share their time with no other, and need no look

    def see(self, record: ExportRecord) -> None:
        if record.continues:
            return
        self.count += 1
        self._source = self._source or record.source
        self.has_many_sources |= record.source not in ("", self._source)
        if record.time is not None and record.time != self.time:
            self._times.add(record.time - (self.time or record.time))
            self._ties.forget()
            self.time, self._unseen = record.time, record
            return
        for tied in filter(None, (self._unseen, record)):
            self._ties.see(tied.text.partition("\n")[0], tied.source)
        self._unseen = None

    def direction_of_ties(self) -> int:
        """1 if records that share a time run oldest first, and else -1. Raises AmbiguousError."""
        self._ties.forget()
        shape, clock = self._ties.shape, self._ties.clock
        if not self.count:
            raise AmbiguousError("is an export with no records. Check its query and its range of time.")
        if shape.forward and not shape.direction:
            raise AmbiguousError(f"is in an unclear order: lines that share a time are shuffled. {_ASK_FOR_ORDER}")
        if direction := shape.direction or self._times.direction or clock.direction:
            return direction
        if self.count > 1 and self._times == Votes():
            raise AmbiguousError(f"does not show its order: no times tell its records apart. {_ASK_FOR_ORDER}")
        return 1 if self._times.forward >= self._times.backward else -1
