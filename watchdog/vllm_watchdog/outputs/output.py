"""The interface of every output, and the base of those that act on a timer."""

from abc import ABC, abstractmethod

from vllm_collectors.system import clock
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.plumbing.background import repeat

STALE_SECONDS = 3.0  # an older outcome is no ground for acting on the server


class Output(ABC):
    name: str | None = None  # with one, it is listed in `collector_up`, and its problem under `gaps`

    @abstractmethod
    def publish(self, outcome: Outcome) -> None:
        """Takes each step's outcome. It runs on the loop's thread, so it must never wait."""

    @property
    def problem(self) -> str | None:
        """What it cannot do, and the fix."""
        return None

    def finish(self) -> None:  # noqa: B027
        """Completes its work before the watcher exits. This may wait, under a deadline."""


class TimedOutput(Output):
    """Considers the latest outcome at intervals, on a thread of its own, so it also acts while the loop is stuck."""

    def __init__(self, thread: str, interval: float) -> None:
        self._latest: Outcome | None = None
        repeat(thread, self._consider_latest, interval)

    def publish(self, outcome: Outcome) -> None:
        self._latest = outcome

    @abstractmethod
    def consider(self, outcome: Outcome, now: float, /) -> None: ...

    def _consider_latest(self) -> None:
        if self._latest:
            self.consider(self._latest, clock.now())
