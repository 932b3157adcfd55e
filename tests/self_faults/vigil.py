"""What must hold through every fault against the watchdog: it answers, raises no alarm, and harms nothing.

The tests print how slow the answers were. `benchmarks/self_faults.py` holds those figures to their targets, and sets
REAL_TIME, which makes each fault last its full length.
"""

import contextlib
import os
import signal
import threading
import time

import httpx

from tests.support.programs import PLAIN_HTTP
from tests.support.waiting import wait_for

IS_REAL_TIME = bool(os.environ.get("REAL_TIME"))
OPTIONS = () if IS_REAL_TIME else ("--stall-after", "6s")
LONGER_THAN_A_STALL = 30 if IS_REAL_TIME else 7


@contextlib.contextmanager
def answering(watchdog, seconds=0):
    """Scrapes it throughout, and for at least so long."""
    answers, is_over = [], threading.Event()

    def scrape():
        while not answers or not is_over.wait(0.1 if IS_REAL_TIME else 0.3):
            for path in ("/metrics", "/healthz"):
                began = time.monotonic()
                try:
                    status = client.get(path).status_code
                except httpx.HTTPError as error:
                    status = repr(error)
                answers.append((time.monotonic() - began, status))

    wait_for(lambda: watchdog.get("/healthz").is_success, "the watchdog to run")
    # A connection for each request, as a probe makes.
    with httpx.Client(base_url=watchdog.url, **PLAIN_HTTP, timeout=60, headers={"Connection": "close"}) as client:
        scraper, until = threading.Thread(target=scrape, daemon=True), time.monotonic() + seconds
        scraper.start()
        try:
            yield
            time.sleep(max(0, until - time.monotonic()))
        finally:
            is_over.set()
            scraper.join(130)
    slowest = max(seconds for seconds, _ in answers)
    print(f"slowest answer: {slowest:.3f} s of {len(answers)}")
    assert {status for _, status in answers} == {200}


@contextlib.contextmanager
def undisturbed(watchdog, server, seconds=LONGER_THAN_A_STALL):
    with answering(watchdog, seconds):
        yield
    assert_serving(server)
    watchdog.reaches("serving")
    assert watchdog.metric("incidents_total") == 0


def assert_serving(server):
    def tokens():
        return httpx.get(f"{server.url}/metrics", **PLAIN_HTTP).text.split()[1]

    before = tokens()
    wait_for(lambda: tokens() != before, "the server to generate")


def problem(watchdog, source):
    return wait_for(
        lambda: [each["problem"] for each in watchdog.status()["gaps"] if each["source"] == source], source
    )[0]


def turns(watchdog, seconds):
    until = wait_for(lambda: watchdog.metric("loop_timestamp_seconds"), "its first turn") + seconds
    wait_for(lambda: watchdog.metric("loop_timestamp_seconds") > until, "its loop to turn")


@contextlib.contextmanager
def frozen(watchdog):
    os.kill(watcher := watchdog.titled("watcher_main"), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(watcher, signal.SIGCONT)
