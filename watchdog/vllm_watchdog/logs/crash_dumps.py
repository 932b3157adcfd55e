"""Reads the stacks that faulthandler prints after a fatal signal. They carry no prefix of vLLM's."""

import re
from dataclasses import dataclass, field, replace

from vllm_watchdog.knowledge.frames import InTraceback
from vllm_watchdog.knowledge.names import Note
from vllm_watchdog.logs.catalogue import Match
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.logs.meanings import LineMeaning, read_line
from vllm_watchdog.logs.tracebacks import FRAME, FRAME_LIMIT, TracebackFrame, meanings_of, place_of

BANNER = "Fatal Python error: "

_THREAD = re.compile(r"(?:(?P<crashed>Current thread 0x|Stack )|Thread 0x).{0,80}\(most recent call first\)")
_FILLERS = ("<", "...", "Garbage-collecting", "Python runtime state", 'File "', "File ???")
_MAX_LINES = 20_000  # faulthandler stops at 100 threads of 100 frames
_PROCESSES = (InTraceback.WORKER, InTraceback.ENGINE, InTraceback.FRONT_END)


@dataclass(slots=True)
class CrashDump:
    first: Line
    match: Match
    last_number: int
    complete: bool = True  # the banner says enough, so a pause need not wait for the stacks
    _crashed: list[TracebackFrame] = field(default_factory=list)  # that thread's frames, the innermost first
    _meanings: set[InTraceback] = field(default_factory=set)  # of every thread's
    _threads: int = 0
    _in_crashed: bool = False

    def take(self, line: Line) -> bool:
        """Adds a line. Returns False if it is no part of this dump."""
        text = line.text.strip()
        if thread := _THREAD.match(text):
            self._threads += 1
            self._in_crashed = bool(thread["crashed"]) and not self._crashed
        elif found := FRAME.match(text):
            frame = TracebackFrame(*found.groups())
            self._meanings |= meanings_of([frame])
            if self._in_crashed and len(self._crashed) < FRAME_LIMIT:
                self._crashed.append(frame)
        elif text and not text.startswith(_FILLERS):
            return False
        self.last_number = line.number
        return line.number - self.first.number < _MAX_LINES

    def meaning(self) -> LineMeaning:
        meaning = read_line(self.first, self.match)
        if not self._threads:
            return meaning
        process = next((each for each in _PROCESSES if each in self._meanings), "unknown")
        return replace(meaning, place=place_of(self._crashed[::-1]), fields={Note.DUMP: process})
