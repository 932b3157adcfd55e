"""The interface of every output."""

from abc import ABC, abstractmethod

from vllm_watchdog.diagnosis.outcome import Outcome


class Output(ABC):
    name: str | None = None  # with one, it is listed in `collector_up`, and its problem under `gaps`

    @abstractmethod
    def publish(self, outcome: Outcome) -> None:
        """Called on the loop's thread after every step, so it must never wait."""

    @property
    def problem(self) -> str | None:
        """What it cannot do, and the fix."""
        return None

    def finish(self) -> None:  # noqa: B027
        """The watcher is about to exit. This may wait, under a deadline."""
