"""Watched time, in which every allowance is counted."""

from dataclasses import dataclass
from itertools import takewhile

from vllm_collectors.intervals import LOOP_LAG, TABLE_INTERVAL
from vllm_watchdog.plumbing.frozen import replace

_MAX_STOPS = 1024


@dataclass(frozen=True, slots=True)
class Clock:
    """Stops while the watchdog cannot look, and loses nothing from before. Its arguments are wall times."""

    now: float = 0.0
    started_at: float = 0.0
    stops: tuple[tuple[float, float], ...] = ()  # each one's start and end, oldest first

    def ticked(self, now: float) -> "Clock":
        """Moves on to `now`. It stops only once a look is overdue, so it advances even if every step is late."""
        if not self.started_at:
            return replace(self, now=now, started_at=now)
        if now - self.now <= LOOP_LAG:  # otherwise the watchdog was frozen or starved
            return replace(self, now=now)
        stops = (*self.stops, (self.now + TABLE_INTERVAL, now))
        return replace(self, now=now, stops=stops[-_MAX_STOPS:])

    def since(self, start: float) -> float:
        """How long something that began then has gone on."""
        return self.between(start, self.now)

    def between(self, start: float, end: float) -> float:
        return self._watched(start, end)

    def age(self, seen_at: float) -> float:
        """How long the watchdog has looked without seeing it again. Unlike `since`, a replay adds nothing to it."""
        return self._watched(seen_at, self.now)

    def _watched(self, start: float, end: float) -> float:
        start = max(start, self.stops[0][1] if len(self.stops) == _MAX_STOPS else self.started_at)
        recent = takewhile(lambda stop: stop[1] > start, reversed(self.stops))
        return end - start - sum(min(ended, end) - max(began, start) for began, ended in recent if began < end)

    def running_since(self, at: float) -> float:
        """When the unbroken watch that was under way at that time began."""
        return next((ended for _, ended in reversed(self.stops) if ended <= at), self.started_at)
