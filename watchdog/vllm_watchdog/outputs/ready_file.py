"""--ready-file: holds an expiry time while the server is stuck, so that a probe passes once the watchdog fails."""

import time
from pathlib import Path

from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.outputs.output import STALE_SECONDS, TimedOutput
from vllm_watchdog.plumbing.whole_files import write_whole

VALID_SECONDS = 10


class ReadyFile(TimedOutput):
    name = "ready_file"
    problem: str | None = None

    def __init__(self, path: Path) -> None:
        super().__init__("readiness", 1.0)
        self._path = path

    def consider(self, outcome: Outcome, now: float) -> None:
        incident = outcome.verdict.incident
        try:
            if incident and outcome.is_withdrawal_due and now - outcome.at <= STALE_SECONDS:
                write_whole(self._path, f"{int(time.time()) + VALID_SECONDS} {incident.kind}\n".encode())
                self._path.chmod(0o644)  # the probe may run in another container, as another user
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            self.problem = f"{self._path} cannot be written: {error.strerror}. Give --ready-file a writable folder."
        else:
            self.problem = None
