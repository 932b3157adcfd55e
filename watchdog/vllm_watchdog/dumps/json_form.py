"""Reads py-spy's JSON token by token: a paste is seldom one valid document, and locals must never be held."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_watchdog.dumps.samples import Sample, ThreadBuilder
from vllm_watchdog.privacy.plain_text import LINE_LIMIT

MARK = '"owns_gil"'
_STRING = r'"(?:[^"\\]|\\.)*+"?'  # one that is never closed must not be searched again from each of its quotes
_TOKEN = re.compile(rf'"(\w+)"\s*:\s*({_STRING}|\d{{1,20}}|true|false)?|{_STRING}|([{{}}])')
_JSON_LINE = re.compile(r'[\s`\[\],]*(?:$|[{}]|"\w+"\s*:)')
_KEYS = frozenset(
    ("pid", "thread_id", "thread_name", "os_thread_id", "active", "name", "filename", "short_filename", "line")
)
_MAX_DEPTH = 8
_CUT_SHORT = "A JSON dump is cut short, so a thread was left out. Copy the whole output again."
_TOO_LONG = "A JSON dump is on a line too long to read. Pass it as py-spy prints it, or through `jq .`"


@dataclass(slots=True)
class _Object:
    values: dict[str, object] = field(default_factory=dict)
    frames: ThreadBuilder | None = None  # only a thread has them

    def text(self, key: str) -> str:
        value = self.values.get(key)
        return value.encode(errors="replace").decode() if isinstance(value, str) else ""

    def number(self, key: str) -> int | None:
        value = self.values.get(key)
        return value if isinstance(value, int) else None


class JsonForm:
    def __init__(self, on_sample: Callable[[Sample], None], on_problem: Callable[[str], None]) -> None:
        self._on_sample, self._on_problem = on_sample, on_problem
        self._objects: list[_Object] = []
        self._sample = Sample()

    @property
    def is_open(self) -> bool:
        return self._is_in_thread or bool(self._sample.threads)

    @property
    def _is_in_thread(self) -> bool:
        return any(each.frames and each.values.keys() & {"thread_id", "active"} for each in self._objects)

    def read(self, text: str) -> bool:
        """Takes one line. True if it is of a thread's frames, which no log reader should see."""
        if not _JSON_LINE.match(text):
            self.close()
            return False
        if len(text) >= LINE_LIMIT // 2 and MARK in text and len(text.encode()) >= LINE_LIMIT:
            self._on_problem(_TOO_LONG)
            return True
        is_dump = self._is_in_thread
        for key, value, brace in (match.groups() for match in _TOKEN.finditer(text)):
            if brace == "{":
                self._objects = [*self._objects[1 - _MAX_DEPTH :], _Object()]
            elif brace and self._objects:
                is_dump |= self._end(self._objects.pop())
            elif key and self._objects:
                self._set(self._objects[-1], key, value)
        return is_dump

    def close(self) -> None:
        if self._is_in_thread:
            self._on_problem(_CUT_SHORT)
        self._objects = []
        self._end_sample()

    def _end_sample(self) -> None:
        if self._sample.threads:
            self._on_sample(self._sample)
        self._sample = Sample()

    def _set(self, target: _Object, key: str, value: str | None) -> None:
        if key == "frames":
            target.frames = ThreadBuilder()
        elif key in _KEYS and value:
            try:
                target.values[key] = json.loads(value)
            except ValueError:
                target.values.pop(key, None)

    def _end(self, ended: _Object) -> bool:
        """Hands a finished object to its thread or sample. True if it was a thread."""
        if ended.frames and "thread_id" in ended.values:
            name, tid, pid = ended.text("thread_name"), ended.number("os_thread_id"), ended.number("pid")
            if pid != self._sample.pid or self._sample.has(name, tid):
                self._end_sample()
            self._sample.pid = pid
            active = ended.values.get("active")
            thread = ended.frames.build(name, tid, active if isinstance(active, bool) else None)
            self._sample.add(thread, str(ended.number("thread_id")))
            return True
        if self._objects and (frames := self._objects[-1].frames) and "filename" in ended.values:
            file = ended.text("short_filename") or ended.text("filename")
            frames.add(ended.text("name"), file, ended.number("line") or 0)
        return False
