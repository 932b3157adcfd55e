"""Posts each incident, its end and what recovery did as Events, so that `kubectl describe pod` tells the story."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from vllm_collectors.kubernetes.api import KubeApi, KubeError
from vllm_collectors.system.clock import rfc3339
from vllm_watchdog.diagnosis.outcome import Change, Event, Outcome
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.plumbing.outbox import Outbox
from vllm_watchdog.verdict import State

_FINISH_SECONDS = 3.0
_MAX_WAITING = 32
_MAX_MESSAGE = 1000
_RECOVERY_REASONS = {Event.RESTARTED: "VllmRestarting", Event.NOT_RESTARTED: "VllmNotRestarted"}


@dataclass(frozen=True, slots=True)
class _PodEvent:
    identity: str  # equal for equal news, so that neither a retry nor a restarted watcher posts it twice
    type: str
    reason: str
    message: str
    at: float


class PodEvents(Output):
    name = "pod_events"
    problem: str | None = None

    def __init__(
        self, api: KubeApi, container: Callable[[], str], uid: Callable[[], str | None], server: str | None = None
    ) -> None:
        self._routes = f"/servers/{server}" if server else ""
        self._api = api
        self._container = container
        self._uid = uid
        self._outbox = Outbox("events", self._post, limit=_MAX_WAITING)

    def publish(self, outcome: Outcome) -> None:
        for event in filter(None, (_event_for(change, self._routes) for change in outcome.changes)):
            self._outbox.put(event)

    def finish(self) -> None:
        self._outbox.wait(_FINISH_SECONDS, unless=lambda: self.problem)

    def _post(self, event: _PodEvent) -> bool:
        try:
            self._api.create("events", self._body(event))
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                self.problem = f"{error} Until then, incidents are missing from `kubectl describe pod`."
                return error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
        self.problem = None
        return True

    def _body(self, event: _PodEvent) -> dict[str, object]:
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": self._api.namespace(), "name": self._api.pod}
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{self._api.pod[:200].rstrip('.-')}.{event.identity}"},
            "involvedObject": {**pod, "uid": self._uid(), "fieldPath": f"spec.containers{{{self._container()}}}"},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "vllm-watchdog"},
            "firstTimestamp": rfc3339(event.at),
            "lastTimestamp": rfc3339(event.at),
            "count": 1,
        }


def _event_for(change: Change, routes: str) -> _PodEvent | None:
    incident = change.incident
    if change.is_new_finding:
        reason = "VllmCrashed" if change.state is State.CRASHED else "VllmStalled"
        message = f"{incident.kind}: {incident.summary} Bundle: {routes}/incidents/{incident.id}/dump"
        return _event(f"{incident.id} {incident.kind} {incident.culprit}", "Warning", reason, message)
    if change.event is Event.RESOLVED:
        return _event(incident.id, "Normal", "VllmIncidentOver", f"Incident {incident.id} is over: {incident.ending}.")
    if change.event in _RECOVERY_REASONS:
        return _event(f"{incident.id} {change.text}", "Warning", _RECOVERY_REASONS[change.event], change.text)
    return None


def _event(news: str, event_type: str, reason: str, message: str) -> _PodEvent:
    identity = hashlib.sha256(f"{news} {reason}".encode()).hexdigest()[:16]
    return _PodEvent(identity, event_type, reason, message[:_MAX_MESSAGE], time.time())
