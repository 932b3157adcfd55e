"""Unix time that never steps, so that setting the system's clock cannot look like a stall."""

import time

_OFFSET = time.time() - time.monotonic()


def now() -> float:
    return _OFFSET + time.monotonic()
