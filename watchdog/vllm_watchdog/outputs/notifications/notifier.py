"""Sends each change to each receiver, in order. Every receiver has a queue and a thread of its own."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from vllm_collectors.retries import BackOff
from vllm_watchdog.diagnosis.outcome import Event, Outcome
from vllm_watchdog.outputs.notifications.message import EVENTS, Message, NotDeliveredError
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.plumbing.outbox import Outbox

RESULTS = ("sent", "retried", "dropped")
MAX_WAITING = 64
FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 60.0
_PATIENCE = 3600.0  # with one message, while others wait behind it
_FINISH_SECONDS = 5.0

Send = Callable[[str, Message], None]


class Notifier(Output):
    def __init__(self, name: str, send: Send, urls: Sequence[str], server: str | None = None) -> None:
        self.name = name
        self.results: Counter[str] = Counter()
        self._server = server
        self._receivers = [
            _Receiver(f"URL {number} of --{name}", send, url, self.results) for number, url in enumerate(urls, 1)
        ]
        self._over: deque[str] = deque(maxlen=8)

    def publish(self, outcome: Outcome) -> None:
        for change in outcome.changes:
            if change.event is Event.RESOLVED:
                self._over.append(change.incident.id)
            if change.event in EVENTS:
                is_over = not change.is_new_finding and change.incident.id in self._over
                for receiver in self._receivers:
                    receiver.put(Message(change, outcome.node_report.host, self._server, is_over))

    @property
    def problem(self) -> str | None:
        return " ".join(each.problem for each in self._receivers if each.problem) or None

    @property
    def has_unsent(self) -> bool:
        return any(each.outbox.waiting for each in self._receivers)

    def finish(self) -> None:
        until = time.monotonic() + _FINISH_SECONDS
        for receiver in self._receivers:
            receiver.finish(until)


class _Receiver:
    def __init__(self, title: str, send: Send, url: str, results: Counter[str]) -> None:
        self._title, self._send, self._url, self._results = title, send, url, results
        self.outbox = Outbox[tuple[Message, float]](
            "notifier", self._deliver, limit=MAX_WAITING, retry_seconds=FIRST_PAUSE, keeps_the_newest=True
        )
        self._back_off = BackOff(FIRST_PAUSE, _LONGEST_PAUSE)
        self._next_try_at = 0.0
        self.problem: str | None = None

    def put(self, message: Message) -> None:
        if not self.outbox.put((message, time.monotonic())):
            self._results["dropped"] += 1

    def finish(self, until: float) -> None:
        self.outbox.wait(max(0.0, until - time.monotonic()), unless=lambda: self._next_try_at > until)

    def _deliver(self, item: tuple[Message, float]) -> bool:
        message, queued_at = item
        if time.monotonic() < self._next_try_at:
            return False
        try:
            self._send(self._url, message)
        except NotDeliveredError as error:
            self.problem = f"A message for {self._title} was not delivered: {error}."
            is_in_the_way = time.monotonic() - queued_at > _PATIENCE and len(self.outbox.waiting) > 1
            if not (error.is_final or is_in_the_way):
                self._results["retried"] += 1
                self._next_try_at = time.monotonic() + self._back_off.next_pause()
                return False
            self._results["dropped"] += 1
        else:
            self.problem = None
            self._results["sent"] += 1
        self._back_off.reset()
        return True
