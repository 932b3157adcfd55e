"""--notify: hands a message to a short-lived child that has Apprise."""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from vllm_watchdog.diagnosis.outcome import Event
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.outputs.notifications import apprise_child
from vllm_watchdog.outputs.notifications.apprise_child import Status
from vllm_watchdog.outputs.notifications.message import Message, NotDeliveredError

_SECONDS = 30.0
_LASTING_PROBLEMS: dict[int | None, str] = {
    Status.NO_APPRISE: "Apprise is not installed. Install the extra: pip install 'vllm-watchdog[notify]'",
    Status.UNKNOWN_URL: "Apprise does not know such a URL. Try it with `apprise --dry-run -vv URL`",
}
# One child at a time for each URL, though every server of a node may fail at once.
_turns: dict[str, threading.Lock] = {}


def check_urls(urls: Sequence[str]) -> None:
    for number, url in enumerate(urls, 1):
        if problem := _LASTING_PROBLEMS.get(_run({"url": url})):
            raise WatchdogError(f"URL {number} of --notify cannot be used: {problem}.")


def notify(url: str, message: Message, *, folder: Path) -> None:
    # Not "info" for a restart: Opsgenie closes an alert on that.
    tone = "success" if message.is_over else "warning" if message.change.event is Event.RESTARTED else "failure"
    with _turns.setdefault(url, threading.Lock()):
        status = _run({"url": url, "body": message.text, "tone": tone, "key": message.key, "folder": str(folder)})
    if status in _LASTING_PROBLEMS:
        raise NotDeliveredError(_LASTING_PROBLEMS[status], is_final=True)
    if status != Status.DONE:
        cause = "the service refused it or is out of reach" if status == Status.REFUSED else "Apprise did not finish"
        raise NotDeliveredError(f"{cause}. To see why, run `apprise -vv -b test URL`")


def _run(order: dict[str, str]) -> int | None:
    argv, silent = [sys.executable, "-P", "-m", apprise_child.__name__], subprocess.DEVNULL  # its log may hold the URL
    try:
        done = subprocess.run(argv, input=json.dumps(order).encode(), stdout=silent, stderr=silent, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.returncode
