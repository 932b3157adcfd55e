"""Posts each incident, its end and what recovery did as Events, so that `kubectl describe pod` tells the story."""

import collections
import hashlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from vllm_collectors.kube_api import KubeApi, KubeError
from vllm_collectors.log_cursor import rfc3339
from vllm_watchdog.background import repeat
from vllm_watchdog.verdict import Incident, State, Verdict

_RETRY_SECONDS = 10.0
_MAX_WAITING = 32
_MAX_MESSAGE = 1000


@dataclass(frozen=True, slots=True)
class _Event:
    identity: str  # equal for equal news, so that neither a retry nor a restarted watcher posts it twice
    type: str
    reason: str
    message: str
    at: float


class PodEvents:
    def __init__(self, api: KubeApi, container: str, uid: Callable[[], str | None]) -> None:
        self._api = api
        self._container = container
        self._uid = uid
        self._open: Incident | None = None
        self._waiting: collections.deque[_Event] = collections.deque()
        self._changed = threading.Condition()
        self._wake = repeat("events", self._post_all, _RETRY_SECONDS)
        self.problem: str | None = None

    def announce(self, verdict: Verdict) -> None:
        old, new = self._open, verdict.incident
        self._open = new
        if old and (new is None or new.id != old.id):
            self._add(old.id, "Normal", "VllmIncidentOver", f"Incident {old.id} is over.")
        if new and (old is None or _news(new) != _news(old)):
            reason = "VllmCrashed" if verdict.state is State.CRASHED else "VllmStalled"
            self._add(_news(new), "Warning", reason, f"{new.kind}: {new.summary} Bundle: /incidents/{new.id}/dump")

    def note_recovery(self, incident_id: str, outcome: str, text: str) -> None:
        reason = "VllmRestarting" if outcome == "restarted" else "VllmNotRestarted"
        self._add(f"{incident_id} {outcome}", "Warning", reason, text)

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self.problem, seconds)

    def _add(self, news: str, event_type: str, reason: str, message: str) -> None:
        identity = hashlib.sha256(f"{news} {reason}".encode()).hexdigest()[:16]
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(_Event(identity, event_type, reason, message[:_MAX_MESSAGE], time.time()))
        self._wake.set()

    def _post_all(self) -> None:
        while self._waiting:
            problem, is_settled = None, True
            try:
                self._api.create("events", self._body(self._waiting[0]))
            except KubeError as error:
                if error.status != httpx.codes.CONFLICT:
                    problem = f"{error} Until then, incidents are missing from `kubectl describe pod`."
                    is_settled = error.status in (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY)
            with self._changed:
                self.problem = problem
                self._changed.notify_all()
                if not is_settled:
                    return
                self._waiting.popleft()

    def _body(self, event: _Event) -> dict[str, object]:
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": self._api.namespace(), "name": self._api.pod}
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{self._api.pod[:200].rstrip('.-')}.{event.identity}"},
            "involvedObject": {**pod, "uid": self._uid(), "fieldPath": f"spec.containers{{{self._container}}}"},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "vllm-watchdog"},
            "firstTimestamp": rfc3339(event.at),
            "lastTimestamp": rfc3339(event.at),
            "count": 1,
        }


def _news(incident: Incident) -> str:
    return f"{incident.id} {incident.kind} {incident.culprit}"
