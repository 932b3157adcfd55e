"""When each life of the server ran, so that what Kubernetes reports by time can be given to the right one."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from vllm_collectors.observations import Life, ProcessTable
from vllm_collectors.system import clock, procfs

# Processes are listed once a second, so one may run for this long before and after it is seen.
UNSEEN_SECONDS = 1.5
_KEPT = 8


@dataclass
class _Span:
    life: Life
    began: float
    seen_at: float


class Lifetimes:
    """Finds the life that ran at a time on the node's wall clock, which the kubelet's reports use."""

    def __init__(self, table: Callable[[], ProcessTable]) -> None:
        self._table = table
        self._spans: list[_Span] = []
        self._lock = threading.Lock()

    def refresh(self) -> None:
        table = self._table()
        if table.life is None or not table.processes:
            return
        with self._lock:
            if not self._spans or self._spans[-1].life != table.life:
                began = clock.now() - procfs.seconds_since(table.life.start_ticks)
                self._spans = [*self._spans[-_KEPT:], _Span(table.life, began, table.at)]
            is_alive = procfs.is_alive(table.life)
            self._spans[-1].seen_at = max(self._spans[-1].seen_at, clock.now() if is_alive else table.at)

    def latest(self) -> Life | None:
        return self._spans[-1].life if self._spans else None

    def running_at(self, wall_time: float) -> Life | None:
        at = _steady(wall_time)
        span = next((each for each in reversed(self._spans) if each.began <= at), None)
        return span.life if span and at <= span.seen_at + UNSEEN_SECONDS else None

    def ended_at(self, whole_second: float) -> Life | None:
        """The life that ended with its container. One that ended long before it tells nothing of its exit code."""
        at = _steady(whole_second)
        for span in reversed(self._spans):
            if span.began <= at + 1 and not procfs.is_alive(span.life):
                return span.life if abs(at - span.seen_at) <= 2 * UNSEEN_SECONDS else None
        return None


def _steady(wall_time: float) -> float:
    return wall_time + clock.now() - time.time()
