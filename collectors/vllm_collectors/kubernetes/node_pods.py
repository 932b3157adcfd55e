"""The pods of one node, from a single watch, and each server's view of its own."""

import threading
import time
from collections.abc import Callable, Iterator

from vllm_collectors.kubernetes.api import KubeApi
from vllm_collectors.kubernetes.pod_watch import PodWatch
from vllm_collectors.kubernetes.pods import Pod
from vllm_collectors.observations import Problem

_LISTED_WITHIN = 10.0  # of the start of a watch
_WAIT_SECONDS = 1.0


class NodePods:
    name = "pods"
    interval = 0.0
    deadline = 15.0

    def __init__(self, api: KubeApi, node: str, selector: str | None) -> None:
        labels = {"labelSelector": selector} if selector else {}
        self.watch = PodWatch(api, {"fieldSelector": f"spec.nodeName={node}", **labels})
        self._pods: dict[str, tuple[float, Pod]] = {}
        self.on_change: Callable[[Pod], None] = lambda _: None

    def find(self, node_uid: str) -> Pod | None:
        """From any thread."""
        return self._pods.get(node_uid, (0.0, None))[1]

    def with_container(self, container_id: str) -> Pod | None:
        """From any thread."""
        return next((pod for _, pod in list(self._pods.values()) if pod.container_with(container_id)), None)

    def collect(self) -> Iterator[Problem]:
        for pod, has_left in self.watch.changes():
            self.on_change(pod)
            if has_left:
                self._pods.pop(pod.node_uid, None)
            else:
                self._pods[pod.node_uid] = time.monotonic(), pod
        began = self.watch.connected_at
        if began and time.monotonic() - began > _LISTED_WITHIN:  # some may have gone between two watches
            self._pods = {uid: kept for uid, kept in self._pods.items() if kept[0] >= began}
        if self.watch.problem:
            yield Problem(text=f"{self.watch.problem} Until then, servers in new pods are not watched.")


class OnePod:
    """One server's view of its pod. The latest state stays after the pod has left the node."""

    def __init__(self, pod: Pod, watch: PodWatch) -> None:
        self.latest = pod
        self._watch = watch
        self._has_changed = threading.Event()
        self._has_changed.set()

    @property
    def problem(self) -> str | None:
        return self._watch.problem

    def update(self, pod: Pod) -> None:
        self.latest = pod
        self._has_changed.set()

    def changes(self) -> Iterator[tuple[Pod, bool]]:
        if self._has_changed.wait(_WAIT_SECONDS):
            self._has_changed.clear()
            yield self.latest, False
