"""Holds watchdogs to what they say about a fault on an accelerator."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.recordings.truth import Period
from vllm_watchdog.verdict import Side


@contextlib.contextmanager
def blaming_only(rank, *watchdogs, never_side=None):
    """Reads each /status ten times a second meanwhile. Naming nobody is allowed."""
    since, done = time.time(), threading.Event()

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
    sides = {"side": [None, *(side for side in Side if side != never_side)]} if never_side else {}
    for watchdog in watchdogs:
        watchdog.truth.periods.append(Period(since, time.time(), may_have={"rank": [None, rank], **sides}))


def readings(watchdog):
    """Each rank's GPU, as /status shows it."""
    return {each["rank"]: each["device"] for each in watchdog.status()["processes"] if each["role"] == "worker"}
