"""Reads a log's bytes into events. Most lines of a long log are skipped by one Aho-Corasick pass and never decoded."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from vllm_watchdog.logs.catalogue import Catalogue
from vllm_watchdog.logs.envelopes import Envelopes
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.logs.interpreter import Interpreter
from vllm_watchdog.logs.layers import UnknownPrefix
from vllm_watchdog.logs.terminal_wraps import Numbered, Unwrapper
from vllm_watchdog.privacy.plain_text import Decoder, shorten
from vllm_watchdog.privacy.redaction import Redactor

# Lines read in full at the start, where the layout, the ranks and any wrapping show, and after each trouble.
_OPENING_LINES = 2000
_LINES_AFTER_TROUBLE = 32
_SLICE = 256 * 1024
# A copy of such a record, equal to the second, says nothing new.
_STAMPED_INFO = re.compile(rb".{0,200}?INFO[^ ]{0,8} [^ ]{0,8}\d\d-\d\d \d\d:\d\d:\d\d.{0,1000}")
_MAX_SEEN = 128


class LogReader:
    """Reads one log. The events do not depend on how the bytes are chunked."""

    def __init__(
        self, catalogue: Catalogue, source: str, first_line: int = 1, redactor: Redactor | None = None
    ) -> None:
        self._catalogue = catalogue
        self._decoder = Decoder()
        self._unwrapper = Unwrapper()
        self._envelopes = Envelopes()
        self._unknown_prefix = UnknownPrefix()
        self._interpreter = Interpreter(catalogue, source, redactor or Redactor())
        self._number = first_line
        self._opening_ends = first_line + _OPENING_LINES
        self._last_skipped: tuple[int, bytes] | None = None
        self._last_read = b""
        self._seen: set[bytes] = set()

    @property
    def mid_record(self) -> bool:
        return self._interpreter.mid_record

    def read_all(self, chunks: Iterable[bytes]) -> Iterator[LogEvent]:
        for chunk in chunks:
            yield from self.feed(chunk)
        yield from self.finish()

    def feed(self, data: bytes) -> list[LogEvent]:
        events: list[LogEvent] = []
        for start in range(0, len(data), _SLICE):
            self._scan(self._decoder.feed(data[start : start + _SLICE]))
            events += self._interpreter.drain()
        return events

    def pause(self) -> list[LogEvent]:
        """The events that are complete, for when the log goes quiet. Half a line or half a traceback keeps waiting."""
        self._pass_on(self._unwrapper.flush())
        self._interpreter.close(everything=False)
        return self._interpreter.drain(skip_unfinished=True)

    def finish(self) -> list[LogEvent]:
        self._scan(self._decoder.finish())
        if self._last_skipped:
            self._read(*self._last_skipped)  # for the time at which the log ends
            self._last_skipped = None
        self._pass_on(self._unwrapper.flush())
        for line in self._envelopes.flush():
            self._interpreter.read(self._unknown_prefix.remove(line))
        self._interpreter.close(everything=True)
        self._interpreter.mark_end(self._number - 1)
        return self._interpreter.drain()

    def _attentive(self) -> bool:
        """Whether every line must be read here, and not only those with an anchor."""
        return (
            self._number < self._opening_ends
            or self._number <= self._interpreter.last_trouble + _LINES_AFTER_TROUBLE
            or self._interpreter.mid_record
            or self._envelopes.waiting
            or self._unwrapper.width is not None
        )

    def _scan(self, block: bytes) -> None:
        anchors = self._catalogue.anchors.find(block)
        position = 0
        while position < len(block):
            if not self._attentive():
                self._pass_on(self._unwrapper.flush())
                if not self._attentive():
                    self._remember(self._last_read)
                    position = self._skip(block, position, anchors)
                    if position == len(block):
                        return
            end = block.index(b"\n", position)
            self._last_skipped, self._last_read = None, block[position:end]
            self._read(self._number, self._last_read)
            self._number += 1
            position = end + 1

    def _remember(self, line: bytes) -> None:
        self._last_read = b""
        if _STAMPED_INFO.fullmatch(line):
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            self._seen.add(line)

    def _skip(self, block: bytes, position: int, anchors: list[int]) -> int:
        """Returns the start of the next line that holds an anchor, and is no copy."""
        target = len(block)
        for index in range(bisect_left(anchors, position), len(anchors)):
            start = block.rfind(b"\n", 0, anchors[index]) + 1
            if block[start : block.index(b"\n", start)] not in self._seen:
                target = start
                break
        if target > position:
            self._number += block.count(b"\n", position, target)
            self._last_skipped = self._number - 1, block[block.rfind(b"\n", 0, target - 1) + 1 : target - 1]
        return target

    def _read(self, number: int, raw: bytes) -> None:
        text = shorten(raw).decode(errors="replace").rstrip("\r").removeprefix("\ufeff")
        self._pass_on(self._unwrapper.feed(number, text))

    def _pass_on(self, rows: list[Numbered]) -> None:
        for number, text in rows:
            if self._interpreter.read_frame(number, text):
                continue
            for line in self._envelopes.open(number, text):
                self._interpreter.read(self._unknown_prefix.remove(line))
