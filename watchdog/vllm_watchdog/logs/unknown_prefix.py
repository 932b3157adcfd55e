"""Learns a prefix that no layer knows, from the lines where a known prefix or a traceback follows it."""

import re

from vllm_watchdog.logs.layers import Line, peel

_MAX_LESSONS = 16
_NUMBER = re.compile(r"\d+")


class UnknownPrefix:
    """Without this, a process that prints no prefix of its own would be silent, and another would take the blame."""

    def __init__(self) -> None:
        self._shape: re.Pattern[str] | None = None
        self._candidate = ""
        self._lessons = 0

    def remove(self, line: Line) -> Line:
        if self._candidate and self._lessons < _MAX_LESSONS:
            self._learn(line.unknown_prefix or line.text)
        # Two lines in a row must agree: one message without a newline can stand before another, too.
        self._candidate = (
            line.unknown_prefix if line.unknown_prefix.strip(" |+") and "%" not in line.unknown_prefix else ""
        )
        if not (self._shape and line.bare and (found := self._shape.match(line.text))):
            return line
        inner = peel(line.number, line.prefix + line.text[found.end() :])
        inner.prefix = line.prefix + found[0] + inner.prefix[len(line.prefix) :]
        inner.repeated |= line.repeated
        return inner

    def _learn(self, text: str) -> None:
        if self._shape and self._shape.fullmatch(self._candidate):
            return
        if _NUMBER.sub("0", text[:400]).startswith(_NUMBER.sub("0", self._candidate)):
            self._shape = re.compile(r"\d{1,20}+".join(map(re.escape, _NUMBER.split(self._candidate))))
            self._lessons += 1
