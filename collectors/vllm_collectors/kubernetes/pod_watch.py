"""A watch on pods that is renewed whenever it ends."""

import time
from collections.abc import Iterator, Mapping

from vllm_collectors.kubernetes.api import LONGEST_PAUSE, KubeApi, KubeError, Stream, parse_answer
from vllm_collectors.kubernetes.pods import Pod, read_pod
from vllm_collectors.retries import BackOff

WATCH_SECONDS = 120
_MAX_EVENT_BYTES = 4 << 20
_RETRY_SECONDS = 2.0
_QUIET_SECONDS = 0.5


class PodWatch:
    def __init__(self, api: KubeApi, selectors: Mapping[str, str]) -> None:
        self._api = api
        self._selectors = selectors
        self._stream: Stream | None = None
        self._back_off = BackOff(_RETRY_SECONDS, LONGEST_PAUSE)
        self._connect_at = 0.0
        self._unfinished = b""
        self.problem: str | None = None
        self.connected_at: float | None = None  # since when the current watch has been answered

    def changes(self) -> Iterator[tuple[Pod, bool]]:
        """The pods that changed, each with whether it has left. A new watch begins with every pod as it is."""
        try:
            yield from self._read()
        except KubeError as error:
            self._disconnect(error.pause(self._back_off))
            self.problem = str(error)

    def _read(self) -> Iterator[tuple[Pod, bool]]:
        if self._stream is None:
            if time.monotonic() < self._connect_at:
                time.sleep(min(_QUIET_SECONDS, max(0.0, self._connect_at - time.monotonic())))
                return
            # Version 0 takes the API server's cache as it is. Waiting for it to be current can fail for minutes.
            query = {"watch": "true", **self._selectors, "resourceVersion": "0", "timeoutSeconds": str(WATCH_SECONDS)}
            self._stream = Stream(self._api.read("pods", "watch pods", query, WATCH_SECONDS + 10))
        stream, began = self._stream, time.monotonic()
        *lines, self._unfinished = (self._unfinished + stream.take(_QUIET_SECONDS)).split(b"\n")
        for event in map(parse_answer, lines):
            if event.get("type") == "ERROR":
                raise KubeError(f"The watch on the pod failed: {event['object'].get('message')}. It will be renewed.")
            if event.get("type") in ("ADDED", "MODIFIED", "DELETED"):
                yield read_pod(event["object"]), event["type"] == "DELETED"
        if stream.has_ended or len(self._unfinished) > _MAX_EVENT_BYTES:
            self._disconnect(_RETRY_SECONDS / 2)
        elif stream.is_connected:
            self.problem, self.connected_at = None, self.connected_at or began
            self._back_off.reset()

    def _disconnect(self, seconds: float) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._unfinished, self._connect_at = None, b"", time.monotonic() + seconds
        self.connected_at = None
