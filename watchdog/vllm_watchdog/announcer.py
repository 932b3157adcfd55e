"""Says what changes: each incident as one JSON line, and the rest as plain sentences on stderr."""

import contextlib
import json
import logging
import queue
from typing import TextIO

from vllm_watchdog.background import repeat
from vllm_watchdog.codec import to_json
from vllm_watchdog.verdict import State, Verdict

log = logging.getLogger(__name__)

_WORKING = (State.IDLE, State.SERVING, State.SUSPECT)


class Announcer:
    """It writes from its own thread: a reader of the output that stops must not stop the monitor."""

    def __init__(self, incident_lines: TextIO) -> None:
        self._incident_lines = incident_lines
        self._lines: queue.Queue[str | dict[str, object]] = queue.Queue(256)
        self._wake = repeat("announcer", self.flush, 60.0)
        self._last: Verdict | None = None
        self._gaps_said: set[str] = set()

    def announce(self, verdict: Verdict) -> None:
        last, self._last = self._last, verdict
        old, new = last.incident if last else None, verdict.incident
        if old and (new is None or new.id != old.id):
            self._say(f"Incident {old.id} is over.")
        if new and (old is None or new.id != old.id):
            self._say({"event": "incident", "state": verdict.state.value, **json.loads(to_json(new))})
        elif new and old and (new.kind, new.culprit) != (old.kind, old.culprit):
            self._say(f"Incident {new.id} is now {new.kind}: {new.summary}")
        is_routine = last is not None and last.state in _WORKING and verdict.state in _WORKING
        if last and last.state is not verdict.state and not is_routine:
            self._say(f"{verdict.state}: {verdict.summary}")
        for gap in verdict.gaps:
            if gap.problem not in self._gaps_said and len(self._gaps_said) < 200:
                self._gaps_said.add(gap.problem)
                self._say(f"{gap.source}: {gap.problem}")

    def flush(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                line = self._lines.get_nowait()
                if isinstance(line, str):
                    log.info("%s", line)
                else:
                    with contextlib.suppress(OSError):
                        self._incident_lines.write(json.dumps(line) + "\n")
                        self._incident_lines.flush()

    def _say(self, line: str | dict[str, object]) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)
        self._wake.set()
