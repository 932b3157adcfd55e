"""--on-incident: hands each saved bundle to the operator's command, so that evidence can outlive the pod."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.outputs.outbox import Outbox
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.verdict import Incident

log = logging.getLogger(__name__)

_MAX_WAITING = 20
_SAVE_SECONDS = 10.0


def parse_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command)
    except ValueError as error:
        raise WatchdogError(f"--on-incident cannot be split into words: {error}. Check its quotes.") from None
    if not argv:
        raise WatchdogError("--on-incident is blank. Give a command, or leave the option out.")
    return argv


class IncidentHook(Output):
    """It runs once for each incident, and again only when the kind or the culprit changes."""

    def __init__(self, command: str, seconds: float, archive: Archive, server: str | None = None) -> None:
        self._server = server
        self._argv = parse_command(command)
        self._seconds = seconds
        self._archive = archive
        self._outbox = Outbox("on-incident", self._hand_over, limit=_MAX_WAITING, retry_seconds=1.0)
        self._newest: Incident | None = None
        self.failures = 0

    def publish(self, outcome: Outcome) -> None:
        for change in outcome.changes:
            if change.is_new_finding:
                self._newest = change.incident
                self._outbox.put(change.incident)

    @property
    def is_idle(self) -> bool:
        return self._outbox.is_empty

    def finish(self) -> None:
        self._outbox.wait(self._seconds, unless=lambda: self._archive.problem)

    def _hand_over(self, incident: Incident) -> bool:
        self._archive.flush(_SAVE_SECONDS)
        if self._archive.is_being_saved(incident.id):
            return False
        is_superseded = self._newest is not None and self._newest is not incident and self._newest.id == incident.id
        bundle = self._archive.own_bundle(incident.id)
        if bundle and not is_superseded and (failure := self._run(incident, bundle)):
            self.failures += 1
            log.warning("--on-incident %s. Run it by hand on %s.", failure, bundle)
        return True

    def _run(self, incident: Incident, bundle: Path) -> str | None:
        rank = incident.culprit.rank if incident.culprit else None
        details = {"ID": incident.id, "KIND": incident.kind.value, "RANK": "" if rank is None else str(rank)}
        details |= {"SERVER": self._server} if self._server else {}
        environ = {**os.environ, **{f"VLLM_WATCHDOG_INCIDENT_{name}": value for name, value in details.items()}}
        argv = [*self._argv, str(bundle.absolute())]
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
