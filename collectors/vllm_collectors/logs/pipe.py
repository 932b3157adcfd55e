"""The copy of the server's output that `run` hands to the watcher."""

import os
import re
import select
from collections.abc import Iterator

from vllm_collectors.observations import LogChunk

SOURCE = "output"
# The supervisor drops whole lines rather than block, and says so with: NUL, bytes dropped, next line's number, NUL.
_GAP = re.compile(rb"\0gap (\d+) (\d+)\0")
_QUIET_SECONDS = 0.4


class LogPipeCollector:
    name = "output"
    deadline = 15.0

    def __init__(self, descriptor: int) -> None:
        self.interval = 0.05  # lets lines gather, so that a chatty server costs few calls
        self._descriptor = descriptor
        self._is_quiet = True

    def collect(self) -> Iterator[LogChunk]:
        timeout = 5.0 if self._is_quiet else _QUIET_SECONDS
        is_readable = select.select([self._descriptor], [], [], timeout)[0]
        # The whole pipe at once, so that a gap's marker is never split.
        if not is_readable or not (data := os.read(self._descriptor, 1 << 20)):
            if not self._is_quiet:
                self._is_quiet = True
                yield LogChunk(source=SOURCE, data=b"")
            return
        self._is_quiet = False
        head, *rest = _GAP.split(data)
        if head:
            yield LogChunk(source=SOURCE, data=head)
        for skipped, line, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            yield LogChunk(source=SOURCE, data=text, restart_at_line=int(line), skipped_bytes=int(skipped))
