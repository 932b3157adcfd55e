"""A daemon thread that repeats one job. No failed round ends it."""

import logging
import threading
from collections.abc import Callable
from weakref import WeakMethod

log = logging.getLogger(__name__)


def repeat(name: str, method: Callable[[], None], interval: float) -> threading.Event:
    """It lasts as long as the method's object. Setting the returned event runs the next round at once."""
    wake = threading.Event()
    reference = WeakMethod(method, lambda _: wake.set())

    def loop() -> None:
        last_failure = None
        while True:
            wake.wait(interval)
            wake.clear()
            if (job := reference()) is None:
                return
            try:
                job()
            except Exception as error:
                if repr(error) != last_failure:
                    log.exception("The %s thread failed and carries on. Please report this as a watchdog bug", name)
                last_failure = repr(error)
            del job

    threading.Thread(target=loop, name=name, daemon=True).start()
    return wake
