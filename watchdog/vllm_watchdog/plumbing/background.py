"""A daemon thread that repeats one job. No failed round ends it."""

import threading
from collections.abc import Callable
from weakref import WeakMethod

from vllm_collectors.retries import FailureLog


def repeat(name: str, method: Callable[[], None], interval: float) -> threading.Event:
    """Calls `method` at intervals, for as long as its object lasts. Setting the returned event calls it at once."""
    wake = threading.Event()
    reference = WeakMethod(method, lambda _: wake.set())

    def loop() -> None:
        failures = FailureLog(f"The {name} thread")
        while True:
            wake.wait(interval)
            wake.clear()
            if (job := reference()) is None:
                return
            with failures:
                job()
            del job

    threading.Thread(target=loop, name=name, daemon=True).start()
    return wake
