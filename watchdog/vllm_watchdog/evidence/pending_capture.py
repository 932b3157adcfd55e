"""A capture whose logs are not redacted yet. That takes up to a second, which the loop's thread cannot spare."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_collectors.system import clock
from vllm_watchdog.evidence.capture import Capture, LogExcerpt
from vllm_watchdog.evidence.log_tail import LogTail

_TELLING_CHARACTERS = 20_000


class LogEnds:
    """The logs' ends at one moment. Any thread may read them, and only ever redacted."""

    def __init__(self, tails: Sequence[tuple[str, LogTail, int]] = ()) -> None:
        self._tails = tails
        self.at = clock.now()
        self.cost = 0.0  # the CPU seconds that redacting them took

    @cached_property
    def excerpts(self) -> tuple[LogExcerpt, ...]:
        began = time.thread_time()
        excerpts = tuple(LogExcerpt(source, tail.text(), skipped, self.at) for source, tail, skipped in self._tails)
        self.cost = time.thread_time() - began
        return excerpts


@dataclass(frozen=True, slots=True)
class PendingCapture:
    """A capture and its raw logs. Call `finish` on any thread but the loop's."""

    capture: Capture
    logs: LogEnds
    logs_at_incident: LogEnds

    def finish(self) -> Capture:
        logs = self.logs.excerpts
        held = {log.source: log.text for log in logs}
        scrolled_away = tuple(
            log
            for log in self.logs_at_incident.excerpts
            if log.text[-_TELLING_CHARACTERS:] not in held.get(log.source, "")
        )
        return replace(self.capture, logs=(*logs, *self.capture.logs), logs_at_incident=scrolled_away)
