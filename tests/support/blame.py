"""Holds watchdogs to what they say about a fault on an accelerator."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.real.judging import ENFORCES_DEADLINES
from tests.support.waiting import wait_for


@contextlib.contextmanager
def blaming_only(rank, *watchdogs, never_side=None):
    """Reads each /status ten times a second meanwhile. Naming nobody is allowed."""
    done = threading.Event()

    def keep_reading(watchdog):
        while not done.wait(0.1):
            if incident := watchdog.status()["incident"]:
                assert (incident["culprit"] or {}).get("rank") in (None, rank), incident
                assert never_side is None or incident["side"] != never_side, incident

    with ThreadPoolExecutor(len(watchdogs)) as pool:
        readers = [pool.submit(keep_reading, watchdog) for watchdog in watchdogs]
        try:
            yield
        finally:
            done.set()
            for reader in readers:
                reader.result()


def reported(watchdog, *, since, within, **expected):
    """Waits for the one new incident to have these values, which are its own or its culprit's."""

    def incident():
        found = watchdog.status()["incident"]
        return found if found and expected.items() <= {**found, **(found["culprit"] or {})}.items() else None

    found = wait_for(incident, lambda: f"{expected}, but it says {watchdog.status()}", within + 30)
    seconds = time.time() - since
    print(f"\n  {expected} in {seconds:.1f} s: {found['summary']}")
    assert seconds <= within or not ENFORCES_DEADLINES
    assert [each["id"] for each in watchdog.incidents() if each["opened_at"] >= since] == [found["id"]]
    return found


def readings(watchdog):
    """Each rank's GPU, as /status shows it."""
    return {each["rank"]: each["device"] for each in watchdog.status()["processes"] if each["role"] == "worker"}
