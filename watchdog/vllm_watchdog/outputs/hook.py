"""--on-incident: hands each saved bundle to the operator's command, so that evidence can outlive the pod."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vllm_watchdog.diagnosis.outcome import Event, Outcome
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.plumbing.outbox import Outbox
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.verdict import Incident

log = logging.getLogger(__name__)

_MAX_WAITING = 20
_SAVE_SECONDS = 10.0
_FINAL = "final"


def parse_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command)
    except ValueError as error:
        raise WatchdogError(f"--on-incident cannot be split into words: {error}. Check its quotes.") from None
    if not argv:
        raise WatchdogError("--on-incident is blank. Give a command, or leave the option out.")
    return argv


class _Run(NamedTuple):
    incident: Incident
    occasion: str


class IncidentHook(Output):
    """Runs the command when an incident opens or changes, and once more when the bundle has its late evidence."""

    def __init__(
        self,
        command: str,
        seconds: float,
        archive: Archive,
        has_saves_to_come: Callable[[], bool],
        server: str | None = None,
    ) -> None:
        self._has_saves_to_come = has_saves_to_come
        self._server = server
        self._argv = parse_command(command)
        self._seconds = seconds
        self._archive = archive
        self._outbox = Outbox("on-incident", self._hand_over, limit=_MAX_WAITING, retry_seconds=1.0)
        self._newest: _Run | None = None
        self._unfinished: Incident | None = None  # its bundle is still being added to
        self.failures = 0

    def publish(self, outcome: Outcome) -> None:
        for change in outcome.changes:
            if change.event is Event.RESOLVED and self._unfinished and self._unfinished.id == change.incident.id:
                self._ask_for_the_final_run()
            elif change.is_new_finding or change.event is Event.SERVER_CHANGED:
                self._unfinished = change.incident
            if change.is_new_finding:
                self._newest = _Run(change.incident, change.event.value)
                self._outbox.put(self._newest)
        if not self._has_saves_to_come():
            self._ask_for_the_final_run()

    @property
    def has_shipped_its_findings(self) -> bool:
        """Whether the command has had every finding. A restart need not wait for a final run."""
        return all(run.occasion == _FINAL for run in self._outbox.waiting)

    def finish(self) -> None:
        self._ask_for_the_final_run()
        self._outbox.wait(self._seconds, unless=lambda: self._archive.problem)

    def _ask_for_the_final_run(self) -> None:
        if self._unfinished:
            self._outbox.put(_Run(self._unfinished, _FINAL))
        self._unfinished = None

    def _hand_over(self, run: _Run) -> bool:
        incident, newest = run.incident, self._newest
        self._archive.flush(_SAVE_SECONDS)
        if self._archive.is_being_saved(incident.id):
            return False
        has_newer = any(each is newest for each in self._outbox.waiting[1:])
        is_superseded = has_newer and newest is not None and newest.incident.id == incident.id
        bundle = self._archive.own_bundle(incident.id)
        # The previous watcher may not have got to the final run.
        if run.occasion == _FINAL and self._archive.is_saved(incident.id):
            bundle = self._archive.folder.bundle_path(incident.id)
        if bundle is None or is_superseded:
            return True
        if failure := self._run(run, bundle):
            self.failures += 1
            log.warning("--on-incident %s. Run it by hand on %s.", failure, bundle)
        return True

    def _run(self, run: _Run, bundle: Path) -> str | None:
        incident = run.incident
        rank = incident.culprit.rank if incident.culprit else None
        details = {"ID": incident.id, "KIND": incident.kind.value, "RANK": "" if rank is None else str(rank)}
        details |= {"EVENT": run.occasion}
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
