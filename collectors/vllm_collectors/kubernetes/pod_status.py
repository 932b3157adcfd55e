"""What the kubelet knows and /proc does not: exit codes, OOM kills and the pod's deletion."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from vllm_collectors.kubernetes.api import KubeApi, KubeError
from vllm_collectors.kubernetes.lifetimes import Lifetimes
from vllm_collectors.kubernetes.stream import Stream
from vllm_collectors.observations import Exit, OomKill, Problem, StopNotice
from vllm_collectors.system import clock

_WATCH_SECONDS = 120
_MAX_EVENT_BYTES = 4 << 20
_RETRY_SECONDS = 2.0
_REFUSED_RETRY_SECONDS = 30.0


class PodStatusCollector:
    name = "pod_status"
    interval = 0.1
    deadline = 15.0

    def __init__(self, api: KubeApi, container: str, lifetimes: Lifetimes) -> None:
        self.api = api
        self._container = container
        self._lifetimes = lifetimes
        self._stream: Stream | None = None
        self._connect_at = 0.0
        self._unfinished = b""
        self._problem: str | None = None
        self._reported: object = None
        self.uid: str | None = None

    def collect(self) -> Iterator[Exit | OomKill | StopNotice | Problem]:
        self._lifetimes.refresh()
        try:
            for pod in self._changes():
                yield from self._read(pod)
        except KubeError as error:
            self._disconnect(_REFUSED_RETRY_SECONDS if error.is_refusal else _RETRY_SECONDS)
            self._problem = f"{error} Until then, exit codes and OOM kills may be missed."
        if self._problem:
            yield Problem(text=self._problem)

    def _changes(self) -> Iterator[Any]:
        """A new watch begins with the pod as it is, so nothing needs resuming."""
        if self._stream is None:
            if time.monotonic() < self._connect_at:
                return
            query = {"watch": "true", "fieldSelector": f"metadata.name={self.api.pod}"}
            # Version 0 takes the API server's cache as it is. Waiting for it to be current can fail for minutes.
            query |= {"resourceVersion": "0", "timeoutSeconds": str(_WATCH_SECONDS)}
            self._stream = Stream(self.api.read("pods", "watch pods", query, _WATCH_SECONDS + 10))
        *lines, self._unfinished = (self._unfinished + self._stream.take(0.5)).split(b"\n")
        if self._stream.has_ended or len(self._unfinished) > _MAX_EVENT_BYTES:
            self._disconnect(_RETRY_SECONDS / 2)
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                raise KubeError("The Kubernetes API sent something other than JSON. Look for a proxy.") from None
            if event.get("type") == "ERROR":
                raise KubeError(f"The watch on the pod failed: {event['object'].get('message')}. It will be renewed.")
            if event.get("type") in ("ADDED", "MODIFIED", "DELETED"):
                yield event["object"]

    def _disconnect(self, seconds: float) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._unfinished, self._connect_at = None, b"", time.monotonic() + seconds

    def _read(self, pod: Any) -> Iterator[Exit | OomKill | StopNotice]:
        self.uid = pod["metadata"].get("uid")
        names = [container["name"] for container in pod["spec"]["containers"]]
        self._problem = None
        if self._container not in names:
            self._problem = f"The pod has no container {self._container}. Give --container one of: {', '.join(names)}."
        if pod["metadata"].get("deletionTimestamp"):
            yield StopNotice()
        for status in pod.get("status", {}).get("containerStatuses", ()):
            ended = status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated")
            if status["name"] == self._container and ended and ended.get("finishedAt") and ended != self._reported:
                self._reported = ended
                yield from self._ending(ended)

    def _ending(self, ended: Any) -> Iterator[Exit | OomKill]:
        life = self._lifetimes.ended_at(datetime.fromisoformat(ended["finishedAt"]).timestamp())
        if life is None:
            return
        code = ended["exitCode"]
        if ended.get("reason") == "OOMKilled":
            text = f"The kubelet reports that container {self._container} was OOMKilled (exit code {code})"
            yield OomKill(life=life, text=text)
        # Runtimes and shells report a signal as 128 plus its number.
        yield Exit(at=clock.now(), pid=life.pid, status=128 - code if 128 < code <= 128 + 64 else code)
