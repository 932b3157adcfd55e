"""Holds a watchdog to its word, by reading /status ten times a second."""

import os
import time

from tests.support.waiting import wait_for

# Real-time limits are checked by `make test-vllm`. CI's machines are too uneven, and use the fake clock for that.
ENFORCES_DEADLINES = not os.environ.get("CI")


def caught(watchdog, kind, *, within, rank=None, pid=None, since=None):
    """Waits for one new incident of this kind and culprit. No other may be named at any moment."""
    since = since or time.time()

    def incident():
        found = watchdog.status()["incident"]
        culprit = (found and found["culprit"]) or {}
        assert culprit.get("rank") in (None, rank), found
        assert pid is None or culprit.get("pid") in (None, pid), found
        is_named = culprit.get("rank") == rank and pid in (None, culprit.get("pid"))
        return found if found and found["kind"] == kind and is_named else None

    found = wait_for(incident, lambda: f"{kind} on rank {rank}, but it says {watchdog.status()}", within + 60)
    seconds = time.time() - since
    print(f"\n  caught {kind} in {seconds:.1f} s: {found['summary']}")
    assert seconds <= within or not ENFORCES_DEADLINES
    assert [each["id"] for each in watchdog.incidents() if each["opened_at"] >= since] == [found["id"]]
    return found


def stays(watchdog, incident, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        found = watchdog.status()["incident"]
        assert found
        assert [found[key] for key in ("id", "kind", "culprit")] == [incident[key] for key in ("id", "kind", "culprit")]
        time.sleep(0.1)


def resolves(watchdog, incident):
    watchdog.reaches("idle", "serving")
    assert watchdog.incidents()[0]["resolved_at"]
    assert watchdog.incidents()[0]["id"] == incident["id"]


def stays_quiet(watchdog, seconds):
    """Returns the states that it went through."""
    until, states = time.monotonic() + seconds, set()
    while time.monotonic() < until:
        status = watchdog.status()
        assert status["incident"] is None, status
        states.add(status["state"])
        time.sleep(0.1)
    return states
