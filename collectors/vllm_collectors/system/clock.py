"""Unix time that never steps, so that setting the system's clock cannot look like a stall."""

import time
from datetime import UTC, datetime

_STARTED_AT = time.time()
_OFFSET = _STARTED_AT - time.monotonic()


def now() -> float:
    return _OFFSET + time.monotonic()


def on_system_clock(at: float) -> float:
    """A time from `now()` as the system's clock would give it today. One from before this process is left alone."""
    return at + round(time.time() - now()) if at >= _STARTED_AT else at


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
