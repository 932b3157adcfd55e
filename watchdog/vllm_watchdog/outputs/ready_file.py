"""--ready-file: holds an expiry time while the server is stuck, so that a probe passes once the watchdog fails."""

import time
from pathlib import Path

from vllm_collectors.system import clock
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.plumbing.background import repeat
from vllm_watchdog.plumbing.whole_files import write_whole

VALID_SECONDS = 10
_STALE_SECONDS = 3.0


class ReadyFile(Output):
    name = "ready_file"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._problem: str | None = None
        self._latest: Outcome | None = None
        repeat("readiness", self._update_now, 1.0)

    def publish(self, outcome: Outcome) -> None:
        self._latest = outcome

    @property
    def problem(self) -> str | None:
        return self._problem

    def _update_now(self) -> None:
        if self._latest:
            self.update(self._latest, clock.now())

    def update(self, outcome: Outcome, now: float) -> None:
        incident = outcome.verdict.incident
        try:
            if incident and outcome.is_withdrawal_due and now - outcome.at <= _STALE_SECONDS:
                write_whole(self._path, f"{int(time.time()) + VALID_SECONDS} {incident.kind}\n".encode())
                self._path.chmod(0o644)  # the probe may run in another container, as another user
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            self._problem = f"{self._path} cannot be written: {error.strerror}. Give --ready-file a writable folder."
        else:
            self._problem = None
