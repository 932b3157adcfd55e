"""Hands what one reader finds, as of NVML or the kernel's log, to every server's collector."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_MAX_UNREAD = 256


class Subscription(Generic[T]):
    def __init__(self, wake: Callable[[], None]) -> None:
        self._items: deque[T] = deque(maxlen=_MAX_UNREAD)
        self._wake = wake

    def put(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        self._wake()

    def take(self) -> list[T]:
        return [self._items.popleft() for _ in range(len(self._items))]


class Broadcast(Generic[T]):
    def __init__(self) -> None:
        self._subscriptions: WeakSet[Subscription[T]] = WeakSet()
        self._lock = threading.Lock()

    def subscribe(self, wake: Callable[[], None]) -> Subscription[T]:
        """Adds a subscription, which lasts while it is kept. `wake` runs on the reader's thread, and must not wait."""
        subscription = Subscription[T](wake)
        with self._lock:
            self._subscriptions.add(subscription)
        return subscription

    def send(self, *items: T) -> None:
        with self._lock:
            for subscription in self._subscriptions:
                subscription.put(items)
