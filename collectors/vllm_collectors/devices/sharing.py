"""One reader of NVML and one of the kernel's log, whose news goes to every server's watcher on a node."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from vllm_collectors.devices.kernel_log import concerns_a_server
from vllm_collectors.devices.kernel_messages import KernelMessages
from vllm_collectors.devices.nvml_link import NvmlLink
from vllm_collectors.observations import Absence

T = TypeVar("T")

_MAX_UNREAD = 256
_NO_DRIVER_INTERVAL = 5.0


class _Inbox(Generic[T]):
    def __init__(self) -> None:
        self._items: deque[T] = deque(maxlen=_MAX_UNREAD)
        self._has_news = threading.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._has_news.set()

    def take(self, seconds: float = 0.0) -> list[T]:
        self._has_news.wait(seconds)
        self._has_news.clear()
        return [self._items.popleft() for _ in range(len(self._items))]


class _Broadcast(Generic[T]):
    def __init__(self) -> None:
        self._inboxes: WeakSet[_Inbox[T]] = WeakSet()
        self._lock = threading.Lock()

    def subscribe(self) -> _Inbox[T]:
        inbox = _Inbox[T]()
        with self._lock:
            self._inboxes.add(inbox)
        return inbox

    def send(self, item: T) -> None:
        with self._lock:
            for inbox in self._inboxes:
                inbox.put(item)


class SharedNvml:
    name = "nvml"
    deadline = 15.0

    def __init__(self) -> None:
        self.interval = 0.0
        self.link = NvmlLink()
        self._broadcast = _Broadcast[dict[str, Any]]()

    def share(self) -> "NvmlShare":
        self.link.ask_for_report()
        return NvmlShare(self.link, self._broadcast.subscribe())

    def collect(self) -> Iterator[Absence]:
        for message in self.link.receive(5.0):
            self._broadcast.send(message)
        self.interval = 0.0 if self.link.is_running else _NO_DRIVER_INTERVAL
        if not self.link.is_running:
            yield Absence(text="NVML shows no GPU here.")


class NvmlShare:
    def __init__(self, link: NvmlLink, inbox: _Inbox[dict[str, Any]]) -> None:
        self._link = link
        self._inbox = inbox

    @property
    def is_running(self) -> bool:
        return self._link.is_running

    @property
    def heard_at(self) -> float:
        return self._link.heard_at

    def receive(self, seconds: float) -> list[dict[str, Any]]:
        return self._inbox.take(seconds if self.is_running else 0.0)

    def ask_for_report(self) -> None:
        self._link.ask_for_report()

    def close(self) -> None:
        """The child goes on for the other servers."""


class SharedKernelLog:
    name = "kernel_log"
    deadline = 15.0

    def __init__(self, messages: KernelMessages) -> None:
        self.interval = 3600.0 if messages.absence else 0.5
        self._messages = messages
        self._broadcast = _Broadcast[str]()

    def share(self, seconds: float = 10.0) -> "KernelLogShare":
        return KernelLogShare(self._messages.absence, self._broadcast.subscribe(), seconds)

    def collect(self) -> Iterator[Absence]:
        for text in filter(concerns_a_server, self._messages.take()):
            self._broadcast.send(text)
        if self._messages.absence:
            yield self._messages.absence


class KernelLogShare:
    def __init__(self, absence: Absence | None, inbox: _Inbox[str], seconds: float) -> None:
        self.absence = absence
        self._seconds = seconds
        self._inbox = inbox

    def take(self) -> list[str]:
        """It waits for a line, which costs less than asking again and again."""
        return self._inbox.take(self._seconds)
