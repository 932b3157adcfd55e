"""Turns peeled lines into events, in the order in which they began."""

import re
from collections import deque
from dataclasses import dataclass, replace

from vllm_watchdog.knowledge.line_roles import FAILURE_ROLES, LineRole
from vllm_watchdog.knowledge.names import Marker
from vllm_watchdog.logs.catalogue import Catalogue, Match
from vllm_watchdog.logs.client_text import ClientText
from vllm_watchdog.logs.events import LogEvent, Speaker
from vllm_watchdog.logs.exceptions import read_traceback
from vllm_watchdog.logs.glued import split_glued
from vllm_watchdog.logs.layers import HEADING, Line
from vllm_watchdog.logs.meanings import read_line, strongest
from vllm_watchdog.logs.mentions import REQUEST_ORIGIN, announces_traceback, in_quotes, reports_failure
from vllm_watchdog.logs.times import seconds
from vllm_watchdog.logs.tracebacks import EXCEPTION, FRAME, Found, Traceback
from vllm_watchdog.privacy.redaction import Redactor

_OPEN_LIMIT = 128
_QUEUE_LIMIT = 4096
_PATIENCE = 24  # lines of other writers after which a traceback is taken to have ended

_ACCESS_LOG = re.compile(r'\S{0,64} - "[A-Z]{3,7} ')
_LIBRARY = re.compile(
    r"(?i:vllm|[nrh]ccl|oneccl|torch|cuda|gloo|habana|synapse|psm3|rocm|safetensors)|CCL_|NVRM|\bHIP\b|\bray[.:l]"
    r"|GPU|NPU|UR_RESULT|ZE_RESULT|EngineCore|EngineDead|WorkerProc|Engine core|KV cache"
)

_Key = tuple[Speaker, str]  # a writer: the process, and its logging call or level


@dataclass(slots=True)
class _Slot:
    """A traceback's place in the order of events."""

    key: _Key
    traceback: Traceback
    time: float | None
    closed: bool = False


class Interpreter:
    def __init__(self, catalogue: Catalogue, source: str, redactor: Redactor) -> None:
        self._catalogue = catalogue
        self._source = source
        self._redactor = redactor
        self._client = ClientText()
        self._open: dict[_Key, _Slot] = {}
        self._queue: deque[LogEvent | _Slot] = deque()
        self._previous: Line | None = None
        self._latest: tuple[str, _Slot] | None = None  # the traceback that took the last line, and its prefix
        self._stamp = ""
        self._inner_clock = False
        self._recognised = False
        self.last_trouble = -1

    @property
    def mid_record(self) -> bool:
        return self._client.open or bool(self._open)

    def read(self, line: Line) -> None:
        self._latest = None
        self._keep_time(line)
        self._expire(line.number)
        if not self._recognised and (line.origin or _LIBRARY.search(line.prefix + line.text[:1000])):
            self._recognised = True
            self._queue.append(
                LogEvent(role=LineRole.FACT, source=self._source, line=line.number, signature=Marker.LIBRARY)
            )
        if self._client.screen(line):
            return
        for message in split_glued(line):
            self._read_message(message)

    def read_frame(self, number: int, text: str) -> bool:
        """Takes an indented line with the prefix of the traceback line before it, which needs no peeling."""
        if self._latest is None or self._client.open or not self._recognised:
            return False
        prefix, slot = self._latest
        indented = text.startswith(prefix + "  ")
        return indented and not slot.closed and slot.traceback.take_indented(number, text[len(prefix) :])

    def close(self, *, everything: bool) -> None:
        for slot in list(self._open.values()):
            if everything or slot.traceback.complete:
                self._close(slot)

    def mark_end(self, number: int) -> None:
        if self._recognised:
            end = LogEvent(role=LineRole.FACT, source=self._source, line=number, time=self._now(), signature=Marker.END)
            self._queue.append(end)

    def drain(self, *, skip_unfinished: bool = False) -> list[LogEvent]:
        events: list[LogEvent] = []
        waiting: list[_Slot] = []
        while self._queue:
            head = self._queue[0]
            if isinstance(head, LogEvent):
                events.append(head)
            elif head.closed:
                if meaning := read_traceback(head.traceback):
                    events.append(meaning.event(self._source, self._redactor, head.time, head.traceback.repeated))
            elif skip_unfinished:
                waiting.append(head)
            else:
                break
            self._queue.popleft()
        self._queue.extend(waiting)
        return events

    def _keep_time(self, line: Line) -> None:
        # The two clocks can be in different zones, so the outer one serves only until the inner one shows.
        if line.stamp:
            self._stamp, self._inner_clock = line.stamp, True
        elif line.outer_stamp and not self._inner_clock:
            self._stamp = line.outer_stamp

    def _now(self) -> float | None:
        return seconds(self._stamp)

    def _expire(self, number: int) -> None:
        if not self._open:
            return
        patience = _PATIENCE + 2 * len(self._open)
        for slot in list(self._open.values()):
            silence = number - slot.traceback.last_number
            if silence > (patience if slot.traceback.complete else 8 * patience):
                self._close(slot)
        if self._open and (len(self._open) >= _OPEN_LIMIT or len(self._queue) >= _QUEUE_LIMIT):
            self._close(next(iter(self._open.values())))

    def _close(self, slot: _Slot) -> None:
        slot.closed = True
        del self._open[slot.key]

    def _read_message(self, line: Line) -> None:
        previous, self._previous = self._previous, line
        if _ACCESS_LOG.match(line.text):
            # Its path is the client's text, so SignatureId.ACCESS_LOG gets these words instead.
            method = "POST" if ' - "POST ' in line.text[:80] else "GET"
            line.text = f"an HTTP request was answered: {method}" if line.text.endswith("200 OK") else ""
        matches = self._catalogue.find(line.text)
        failures = [match for match in matches if match.signature.role in FAILURE_ROLES]
        marker = next((match for match in matches if match.signature.role not in FAILURE_ROLES), None)
        failures = [match for match in failures if reports_failure(line, match)]
        source_code = self._open and line.text.startswith("    ")
        if marker and not failures and not source_code and (line.level != "ERROR" or marker.signature.any_level):
            self._emit(line, marker)
        elif not self._joins_traceback(line, failures, previous):
            self._read_failure(line, failures, previous)

    def _joins_traceback(self, line: Line, failures: list[Match], previous: Line | None) -> bool:
        key = line.speaker, line.origin or line.level
        announcement = next((match for match in failures if announces_traceback(line, match)), None)
        slot = self._open.get(key) or self._continue_without_header(key, line, previous)
        if slot:
            if not announcement and slot.traceback.take(line, failures):
                self._latest = line.prefix + slot.traceback.margin, slot
                return True
            self._close(slot)
        heading = line.text.endswith(f"{HEADING}:") or line.text.startswith(HEADING)
        if not (announcement or heading or FRAME.match(line.text) or EXCEPTION.match(line.text)):
            return False
        traceback = Traceback.beginning_at(line, previous, announcement)
        traceback.take(line, failures)
        self._open[key] = slot = _Slot(key, traceback, self._now())
        self._queue.append(slot)
        self._latest = line.prefix + traceback.margin, slot
        self.last_trouble = line.number
        return True

    def _continue_without_header(self, key: _Key, line: Line, previous: Line | None) -> _Slot | None:
        """Custom formatters do not repeat the header on a record's later lines, so its traceback changes key."""
        if not (line.bare and previous and previous.origin and HEADING in line.text) or FRAME.match(line.text):
            return None
        slot = self._open.get((previous.speaker, previous.origin))
        if not slot or slot.traceback.raised:
            return None
        self._open[key] = self._open.pop(slot.key)
        slot.key = key
        return slot

    def _read_failure(self, line: Line, failures: list[Match], previous: Line | None) -> None:
        if line.origin:
            failures = [match for match in failures if not in_quotes(line, match)]
        elif line.bare and previous and previous.level == "ERROR" and previous.number == line.number - 1:
            self._read_wrapped(previous, line)
        if REQUEST_ORIGIN.search(line.origin):
            return
        if found := strongest(Found(line, match) for match in failures):
            self._emit(line, found.match)
            self.last_trouble = line.number

    def _read_wrapped(self, first: Line, second: Line) -> None:
        """A paste too short to show its width can still break a phrase in two."""
        for glue in ("", " "):
            whole = replace(first, text=first.text + glue + second.text)
            found = self._catalogue.find(whole.text)
            across = [
                match for match in found if match.signature.role is LineRole.CAUSE and match.start < len(first.text)
            ]
            known = {match.signature.id for match in self._catalogue.find(first.text)}
            if new := [match for match in across if match.signature.id not in known]:
                self._read_failure(whole, new, None)
                return

    def _emit(self, line: Line, match: Match) -> None:
        self._queue.append(read_line(line, match).event(self._source, self._redactor, self._now(), line.repeated))
