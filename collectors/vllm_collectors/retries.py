"""For work that is tried again and again: how long to pause between tries, and how to log its failures."""

import logging

log = logging.getLogger(__name__)

_MAX_REMEMBERED = 64


class BackOff:
    """Pauses that double from `first` to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self.first = self._next = first
        self._longest = longest

    def next_pause(self) -> float:
        pause, self._next = self._next, min(2 * self._next, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self.first


class FailureLog:
    """`with failures:` swallows an exception, so that a loop goes on, and logs each distinct one once."""

    def __init__(self, what: str) -> None:
        """`what` begins a sentence, as "The archive thread" does."""
        self._what = what
        self._logged: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            self.note(error)
        return isinstance(error, Exception)

    def note(self, error: Exception) -> None:
        if repr(error) not in self._logged:
            log.error("%s failed and carries on. Please report this as a watchdog bug", self._what, exc_info=error)
            self._logged = {repr(error), *(self._logged if len(self._logged) < _MAX_REMEMBERED else ())}
