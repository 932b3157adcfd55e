"""--ready-file: holds an expiry time while the server is stuck, so that a probe passes once the watchdog fails."""

import time
from pathlib import Path

from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.whole_files import write_whole

VALID_SECONDS = 10
_STALE_SECONDS = 3.0


class ReadyFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.problem: str | None = None

    def update(self, outcome: Outcome, now: float) -> None:
        incident = outcome.verdict.incident
        try:
            if incident and outcome.is_withdrawal_due and now - outcome.at <= _STALE_SECONDS:
                write_whole(self._path, f"{int(time.time()) + VALID_SECONDS} {incident.kind}\n".encode())
                self._path.chmod(0o644)  # the probe may run in another container, as another user
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            self.problem = f"{self._path} cannot be written: {error.strerror}. Give --ready-file a writable folder."
        else:
            self.problem = None
