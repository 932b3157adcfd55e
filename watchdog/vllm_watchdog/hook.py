"""--on-incident: hands each saved bundle to the operator's command, so that evidence can outlive the pod."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

from vllm_watchdog.background import repeat
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.verdict import Incident

log = logging.getLogger(__name__)

_MAX_WAITING = 20


def parse_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command)
    except ValueError as error:
        raise WatchdogError(f"--on-incident cannot be split into words: {error}. Check its quotes.") from None
    if not argv:
        raise WatchdogError("--on-incident is blank. Give a command, or leave the option out.")
    return argv


class IncidentHook:
    """It runs once for each incident, and again only when the kind or the culprit changes."""

    def __init__(self, command: str | None, seconds: float) -> None:
        self._argv = parse_command(command) if command else None
        self._seconds = seconds
        self._waiting: dict[str, tuple[Incident, Path]] = {}
        self._last: object = None
        self._changed = threading.Condition()
        self._wake = repeat("on-incident", self._run_all, 60.0) if self._argv else None
        self.failures = 0

    def offer(self, incident: Incident, bundle: Path) -> None:
        news = incident.id, incident.kind, incident.culprit
        with self._changed:
            if self._wake and news != self._last and len(self._waiting) < _MAX_WAITING:
                self._last = news
                self._waiting[incident.id] = incident, bundle
                self._wake.set()

    def wait(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, seconds)

    def _run_all(self) -> None:
        while self._waiting:
            with self._changed:
                identity, job = next(iter(self._waiting.items()))
            if failure := self._run(*job):
                self.failures += 1
                log.warning("--on-incident %s. Run it by hand on %s.", failure, job[1])
            with self._changed:
                if self._waiting[identity] is job:
                    del self._waiting[identity]
                self._changed.notify_all()

    def _run(self, incident: Incident, bundle: Path) -> str | None:
        rank = incident.culprit.rank if incident.culprit else None
        details = {"ID": incident.id, "KIND": incident.kind.value, "RANK": "" if rank is None else str(rank)}
        environ = {**os.environ, **{f"VLLM_WATCHDOG_INCIDENT_{name}": value for name, value in details.items()}}
        argv = [*(self._argv or ()), str(bundle.absolute())]
        try:
            child = subprocess.Popen(argv, env=environ, stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0)
        except OSError as error:
            return f"could not be started: {error.strerror}"
        try:
            status = child.wait(self._seconds)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait(1)
            return f"was killed after {self._seconds:g} s (see --on-incident-timeout)"
        return f"ended with status {status}" if status else None
