"""Ends a stalled server, when told to, so that whatever started it starts it again."""

import contextlib
import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable

from vllm_collectors.launchers.ray import RAYLET
from vllm_collectors.observations import Life
from vllm_collectors.system import pidfd, procfs
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.diagnosis.outcome import Change, Event, Outcome
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.outputs.output import STALE_SECONDS, TimedOutput
from vllm_watchdog.plumbing.whole_files import write_whole

GRACE_SECONDS = 10.0
RESULTS = ("restarted", "dry_run", "held", "capped", "failed")
_HOUR = 3600.0


class Recovery(TimedOutput):
    def __init__(
        self, settings: Settings, evidence_is_safe: Callable[[str], bool], announce: Callable[[Change], None]
    ) -> None:
        super().__init__("recovery", 0.5)
        self._announce = announce
        self._settings = settings
        self._evidence_is_safe = evidence_is_safe
        self._hold_file = settings.hold_file or settings.state_dir / "hold"
        self._ledger = settings.state_dir / "restarts.json"
        self._said: set[tuple[str, str]] = set()
        self._doomed: set[Life] = set()
        self._kill_at = 0.0
        self.ended: Life | None = None
        self.results: Counter[str] = Counter()

    def consider(self, judged: Outcome, now: float) -> None:
        if self._doomed:
            self._finish(judged, now)
        settings, incident = self._settings, judged.verdict.incident
        if incident is None or not judged.is_restart_due or judged.life == self.ended:
            return
        if now - judged.at > STALE_SECONDS or not self._evidence_is_safe(incident.id):
            return
        if hold := self._hold():
            self._say(judged, "held", f"Not restarting: {hold}")
        elif settings.restart_dry_run:
            self._say(judged, "dry_run", "The server would be restarted now, but for --restart-dry-run.")
        else:
            self._restart(judged, now)

    def _hold(self) -> str | None:
        try:
            return f"{self._hold_file} exists. Remove it to allow restarts." if self._hold_file.exists() else None
        except OSError as error:
            return f"{self._hold_file} may exist, and cannot be checked: {error.strerror}. Check --hold-file."

    def _restart(self, judged: Outcome, now: float) -> None:
        targets = _targets(judged)
        first = [life for life in targets if life == judged.life] or targets
        try:
            recent = self._recent_restarts()
            if len(recent) >= self._settings.max_restarts_per_hour:
                reason = "--max-restarts-per-hour is reached. Look at the fault."
                self._say(judged, "capped", f"Not restarting: {reason}")
                return
            _signal(first, 0)  # a restart that is not permitted must not use up the cap
            self._save_restarts([*recent, time.time()])
            _signal(first, signal.SIGTERM)
        except WatchdogError as error:
            self._say(judged, "failed", f"Not restarting: {error}")
            return
        except OSError as error:
            fix = "Run as vLLM's user or with the KILL capability."
            self._say(judged, "failed", f"Not restarting: vLLM cannot be signalled: {error.strerror}. {fix}")
            return
        self.ended, self._doomed, self._kill_at = judged.life, targets, now + GRACE_SECONDS
        self._say(judged, "restarted", f"Sent SIGTERM to the server. SIGKILL follows in {GRACE_SECONDS:g} s.", now)

    def _finish(self, judged: Outcome, now: float) -> None:
        if judged.life == self.ended:
            self._doomed |= _targets(judged)
        if now >= self._kill_at:
            doomed, self._doomed = self._doomed, set()
            for life in doomed:
                with contextlib.suppress(PermissionError):
                    _signal([life], signal.SIGKILL)

    def _recent_restarts(self) -> list[float]:
        try:
            return [float(at) for at in json.loads(self._ledger.read_bytes()) if abs(time.time() - at) < _HOUR]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise WatchdogError(f"{self._ledger} cannot be read: {error.strerror}. Delete it.") from None
        except (ValueError, TypeError):
            raise WatchdogError(f"{self._ledger}, which counts restarts, is damaged. Delete it.") from None

    def _save_restarts(self, times: list[float]) -> None:
        try:
            write_whole(self._ledger, json.dumps(times).encode())
        except OSError as error:
            fix = "Free or remount the state folder."
            raise WatchdogError(f"{self._ledger} cannot be written: {error.strerror}. {fix}") from None

    def _say(self, judged: Outcome, result: str, text: str, at: float = 0.0) -> None:
        incident = judged.verdict.incident
        if incident and (incident.id, result) not in self._said:
            self._said = {said for said in self._said if said[0] == incident.id} | {(incident.id, result)}
            self.results[result] += 1
            event = Event.RESTARTED if result == "restarted" else Event.NOT_RESTARTED
            self._announce(Change(event, incident, judged.verdict.state, text, at))


def _targets(judged: Outcome) -> set[Life]:
    # On a node of Ray workers the raylet stands in for the launcher, but it is not vLLM's.
    return {each.life for each in judged.living if each.title != RAYLET}


def _signal(lives: Iterable[Life], number: int) -> None:
    """Signals those that still run. The pidfd is taken before the start time is checked, so no reused pid is hit."""
    for life in lives:
        try:
            descriptor = pidfd.open_process(life.pid)
        except ProcessLookupError:
            continue
        except OSError:
            descriptor = None  # no pidfds here: the check below leaves only a moment's race
        try:
            if procfs.is_alive(life):
                if descriptor is None:
                    os.kill(life.pid, number)
                else:
                    pidfd.send_signal(descriptor, number)
        except ProcessLookupError:
            pass
        finally:
            if descriptor is not None:
                os.close(descriptor)
