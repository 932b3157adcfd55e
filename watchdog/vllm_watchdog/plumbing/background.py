"""A daemon thread that repeats one job. No failed round ends it."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


def repeat(name: str, job: Callable[[], None], interval: float) -> threading.Event:
    """Setting the returned event runs the next round at once."""
    wake = threading.Event()

    def loop() -> None:
        last_failure = None
        while True:
            wake.wait(interval)
            wake.clear()
            try:
                job()
            except Exception as error:
                if repr(error) != last_failure:
                    log.exception("The %s thread failed and carries on. Please report this as a watchdog bug", name)
                last_failure = repr(error)

    threading.Thread(target=loop, name=name, daemon=True).start()
    return wake
