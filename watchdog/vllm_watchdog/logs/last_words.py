"""Finds a shell's report of a fatal signal after a request's record that the crash, or a paste, cut short."""

import re
from dataclasses import replace

from vllm_watchdog.logs.layers import Line

# Nothing else may stand on the line, and only these words are kept, so no client's text is.
_REPORT = re.compile(
    r"(?:\S{1,200}: line \d{1,6}: {1,8}\d{1,9} |\[\d{1,3}\][+-]? {1,8}(?:\d{1,9} )?|zsh: |(?=\w[\w ]{4,24}(?:\(|$)))"
    r"(?P<signal>(?i:segmentation fault|abort(?:ed)?|bus error|illegal instruction|floating point exception|killed))"
    r"(?P<core> {0,24}\(core dumped\))?(?: {0,40}$| {2}|(?(core) |(?!)))"
)
_LINES_AFTER = 8  # a prompt, or Python's warning about leaked semaphores


class LastWords:
    """Holds a shell's report of a signal that was seen inside a logged request.

    It counts only if the request's record never ends. One that does end was all the client's, whatever it quoted.
    """

    def __init__(self) -> None:
        self._report: Line | None = None

    def see(self, line: Line) -> None:
        """Looks at a line of an open request's record, before the client's text is removed."""
        if line.bare and (found := _REPORT.match(line.text)):
            words = found["signal"].capitalize().replace("Aborted", "Abort").replace("Abort", "Aborted")
            self._report = replace(line, text=words + (" (core dumped)" if found["core"] else ""))
        elif self._report and line.number - self._report.number > _LINES_AFTER:
            self._report = None

    def take(self) -> Line | None:
        report, self._report = self._report, None
        return report
