"""Turns peeled lines into events, in the order in which they began."""

import re
from collections import deque
from dataclasses import dataclass, replace
from itertools import zip_longest

from vllm_watchdog.logs.catalogue import Catalogue, Match
from vllm_watchdog.logs.client_text import ClientText
from vllm_watchdog.logs.events import FAILURE_ROLES, LogEvent, Role, Speaker
from vllm_watchdog.logs.exceptions import QUIET_LEVELS, REQUEST_ORIGIN, Reading, read_traceback, strongest
from vllm_watchdog.logs.layers import HEADING, Line, peel, seconds
from vllm_watchdog.logs.tracebacks import EXCEPTION, FRAME, Traceback
from vllm_watchdog.redaction import Redactor
from vllm_watchdog.verdict import Kind

TEXT_LIMIT = 600
_OPEN_LIMIT = 128
_QUEUE_LIMIT = 4096
_PATIENCE = 24  # lines of other writers after which a traceback is taken to have ended

_GLUE = re.compile(
    r"\r|\^M|(?:(?<=it/s\])|(?<=s/it\])|(?<=B/s\])|(?<=toks/s\]))(?=.)"
    r"|(?<=\S)(?=\([A-Z]\w{1,40}(?: rank=\d{1,6})? pid=\d{1,9}\) [A-Z]{4,8} \d|\[rank\d{1,6}\]:\[E)"
)
_REPR = re.compile(r"""\w{1,60}Error\(['"]""")  # the V0 engine and its client log a fatal exception this way
_BAR = re.compile(r"\d%[| ]")
_MAY_BE_GLUED = ("\r", "^M", "/s]", "/it]", " pid=", "]:[E")
_ACCESS = re.compile(r'\S{0,64} - "[A-Z]{3,7} ')
_LIBRARY = re.compile(
    r"(?i:vllm|[nrh]ccl|oneccl|torch|cuda|gloo|habana|synapse|psm3|rocm|safetensors)|CCL_|NVRM|\bHIP\b|\bray[.:l]"
    r"|GPU|NPU|UR_RESULT|ZE_RESULT|EngineCore|EngineDead|WorkerProc|Engine core|KV cache"
)
_PROSE = re.compile(
    r"^#{1,6} |^[-*] |\b(?:I|[Ww]e|[Mm]y|[Oo]ur|[Ii]t|saw|seen?|gets?|says?|said|no|any)\b|[`\"\u201c]$"
)
# Other libraries' loggers, whose headers have no fixed form. NCCL has no level above WARN.
_QUIET_HEADER = re.compile(r"\b(?:INFO|DEBUG|WARNING|(?<!NCCL )WARN|CCL_WARN|CCL_INFO|[Ww]arning)\b|[a-z]Warning: ")
# vLLM logs these and tries something else; they are fatal when they are raised.
_RECOVERABLE = (Kind.CONFIG_ERROR, Kind.WEIGHT_LOAD_ERROR, Kind.NETWORK_CONFIG, Kind.DEVICE_ERROR)
_HOST_FACTS = re.compile(
    r"\b(tensor_parallel_size|pipeline_parallel_size|data_parallel_size|prefill_context_parallel_size|nnodes)"
    r"'?[=:] ?(\d{1,5})\b"
)

_Key = tuple[Speaker, str]


@dataclass(slots=True)
class _Slot:
    """A traceback's place in the order of events."""

    key: _Key
    traceback: Traceback
    time: float | None
    closed: bool = False


def _counts(line: Line, match: Match) -> bool:
    if match.signature.any_level or match.signature.role is Role.WARNING:
        return True
    if line.level:
        return line.level not in QUIET_LEVELS
    before = line.text[: match.start]
    prose = line.bare and _PROSE.search(before[-300:]) and not EXCEPTION.match(line.text)
    return not prose and not _QUIET_HEADER.search(before[:200])


def _announces(line: Line, match: Match) -> bool:
    before = line.text[: match.start]
    quoted = REQUEST_ORIGIN.search(line.origin) or EXCEPTION.match(line.text)
    return match.signature.announces and not quoted and not _in_quotes(before)


def _in_quotes(before: str) -> bool:
    if _REPR.fullmatch(before):
        return False
    return before.count('"') % 2 == 1 or len(re.findall(r"(?<![a-z])'|'(?![a-z])", before)) % 2 == 1


class Interpreter:
    def __init__(self, catalogue: Catalogue, source: str, redactor: Redactor) -> None:
        self._catalogue = catalogue
        self._source = source
        self._redactor = redactor
        self._client = ClientText()
        self._open: dict[_Key, _Slot] = {}
        self._queue: deque[LogEvent | _Slot] = deque()
        self._previous: Line | None = None
        self._latest: tuple[str, _Slot] | None = None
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
            self._queue.append(LogEvent(role=Role.FACT, source=self._source, line=line.number, signature="library"))
        if self._client.screen(line):
            return
        if not any(mark in line.text for mark in _MAY_BE_GLUED) or REQUEST_ORIGIN.search(line.origin):
            self._read_message(line)
            return
        first, *rest = _GLUE.split(line.text)
        self._read_message(replace(line, text=first))
        # Of a bar's many redraws only the last matters; what is glued to it has its own prefix, or none.
        parts = [part for part in rest if part.strip()]
        for part, following in zip_longest(parts, parts[1:], fillvalue=""):
            if _BAR.search(part) and part[:8] == following[:8]:
                continue
            glued = peel(line.number, part)
            glued.speaker = replace(glued.speaker, host=glued.speaker.host or line.speaker.host)
            self._read_message(glued)

    def read_frame(self, number: int, text: str) -> bool:
        """Takes an indented line with the prefix of the traceback line before it, which needs no peeling."""
        if self._latest is None or self._client.open or not self._recognised:
            return False
        prefix, slot = self._latest
        indented = text.startswith(prefix) and text.startswith("  ", len(prefix))
        return indented and not slot.closed and slot.traceback.take_indented(number, text[len(prefix) :])

    def close(self, *, everything: bool) -> None:
        for slot in list(self._open.values()):
            if everything or slot.traceback.complete:
                self._close(slot)

    def mark_end(self, number: int) -> None:
        if self._recognised:
            end = LogEvent(role=Role.FACT, source=self._source, line=number, time=self._now(), signature="end")
            self._queue.append(end)

    def drain(self, *, skip_unfinished: bool = False) -> list[LogEvent]:
        events: list[LogEvent] = []
        waiting: list[_Slot] = []
        while self._queue:
            head = self._queue[0]
            if isinstance(head, LogEvent):
                events.append(head)
            elif head.closed:
                if reading := read_traceback(head.traceback):
                    events.append(self._event(reading, head.time, head.traceback.repeated))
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
        if _ACCESS.match(line.text):
            method = "POST" if ' - "POST ' in line.text[:80] else "GET"
            line.text = f"an HTTP request was answered: {method}" if line.text.endswith("200 OK") else ""
        matches = self._catalogue.find(line.text)
        failures = [match for match in matches if match.signature.role in FAILURE_ROLES]
        marker = next((match for match in matches if match.signature.role not in FAILURE_ROLES), None)
        failures = [match for match in failures if _counts(line, match)]
        source_code = self._open and line.text.startswith("    ")
        if marker and not failures and not source_code and line.level != "ERROR":
            self._emit(line, marker)
        elif not self._joins_traceback(line, failures, previous):
            self._read_failure(line, failures, previous)

    def _joins_traceback(self, line: Line, failures: list[Match], previous: Line | None) -> bool:
        key = line.speaker, line.origin or line.level
        announcement = next((match for match in failures if _announces(line, match)), None)
        slot = self._open.get(key)
        if not slot and line.bare and previous and previous.origin and not FRAME.match(line.text):
            # Custom formatters do not repeat the header on a record's later lines.
            slot = self._open.get((previous.speaker, previous.origin)) if HEADING in line.text else None
            if slot and not slot.traceback.raised and key not in self._open:
                self._open[key] = self._open.pop(slot.key)
                slot.key = key
            else:
                slot = None
        if slot:
            if not announcement and slot.traceback.take(line, failures):
                self._latest = line.prefix + slot.traceback.margin, slot
                return True
            self._close(slot)
        heading = line.text.endswith(f"{HEADING}:") or line.text.startswith(HEADING)
        if not (announcement or heading or FRAME.match(line.text) or EXCEPTION.match(line.text)):
            return False
        traceback = Traceback(line, announcement=announcement)
        if line.text.lstrip().startswith(HEADING):
            traceback.margin = line.text[: line.text.index(HEADING)]
        elif line.text.lstrip(" ").startswith('File "'):
            traceback.margin = line.text[2 : line.text.index("F")]
        if previous and HEADING in line.text and (previous.speaker == line.speaker or line.bare):
            traceback.lead_in = previous.text[:80]
            if line.bare and previous.level == "WARNING" and previous.origin and previous.text.endswith(":"):
                traceback.first = previous
        traceback.take(line, failures)
        self._open[key] = slot = _Slot(key, traceback, self._now())
        self._queue.append(slot)
        self._latest = line.prefix + traceback.margin, slot
        self.last_trouble = line.number
        return True

    def _read_failure(self, line: Line, failures: list[Match], previous: Line | None) -> None:
        if line.origin:
            failures = [match for match in failures if not _in_quotes(line.text[: match.start])]
        elif line.bare and previous and previous.level == "ERROR" and previous.number == line.number - 1:
            self._read_wrapped(previous, line)
        if REQUEST_ORIGIN.search(line.origin):
            return
        if found := strongest((line, match) for match in failures):
            self._emit(line, found[1])
            self.last_trouble = line.number

    def _read_wrapped(self, first: Line, second: Line) -> None:
        """A paste too short to show its width can still break a phrase in two."""
        for glue in ("", " "):
            whole = replace(first, text=first.text + glue + second.text)
            found = self._catalogue.find(whole.text)
            across = [match for match in found if match.signature.role is Role.CAUSE and match.start < len(first.text)]
            known = {match.signature.id for match in self._catalogue.find(first.text)}
            if new := [match for match in across if match.signature.id not in known]:
                self._read_failure(whole, new, None)
                return

    def _emit(self, line: Line, match: Match) -> None:
        signature = match.signature
        if signature.stage == "arguments" or "version" in match.fields:
            match.fields.update(_HOST_FACTS.findall(line.text))
        recoverable = signature.role is Role.CAUSE and line.origin and signature.kind in _RECOVERABLE
        role = Role.CLUE if recoverable and not signature.any_level else signature.role
        reading = Reading(role=role, line=line, text=line.text, match=match, kind=signature.kind)
        self._queue.append(self._event(reading, self._now(), line.repeated))

    def _event(self, reading: Reading, time: float | None, repeated: bool) -> LogEvent:
        redact = self._redactor.line
        line, match = reading.line, reading.match
        speaker = replace(line.speaker, pid=line.speaker.pid or line.native_pid)
        text = redact(reading.text.strip()[: 4 * TEXT_LIMIT])
        event = LogEvent(
            role=reading.role,
            source=self._source,
            line=line.number,
            text=text if len(text) <= TEXT_LIMIT else text[: TEXT_LIMIT - 3] + "...",
            time=time,
            speaker=replace(speaker, host=speaker.host and redact(speaker.host)),
            kind=reading.kind,
            title=reading.exception,
            frame=reading.frame and redact(reading.frame),
            in_worker=reading.in_worker,
            relayed=reading.relayed,
            repeated=repeated,
            fields=reading.fields,
        )
        if not match:
            return event
        signature = match.signature
        fields = {name: value[:200] for name, value in (reading.fields | match.fields).items()}
        return replace(
            event,
            signature=signature.id,
            stage=signature.stage,
            title=signature.title,
            advice=signature.advice,
            fields={
                name: value if value[-1].isdigit() and len(value) < 8 else redact(value)
                for name, value in fields.items()
            },
            vague=signature.vague,
            death=signature.death,
        )
