"""Finds, for a LeaderWorkerSet's leader, the node agents that watch its workers."""

from collections.abc import Iterator

from vllm_collectors.kubernetes.api import LONGEST_PAUSE, KubeApi, KubeError
from vllm_collectors.kubernetes.pods import read_pod
from vllm_collectors.observations import Problem
from vllm_collectors.retries import BackOff
from vllm_collectors.system.network import host_and_port

_INTERVAL = 15.0


class GroupPeers:
    name = "group"
    deadline = 30.0

    def __init__(self, workers: tuple[KubeApi, str], agents: tuple[KubeApi, str | None], port: int) -> None:
        """Each pair is a namespace's API and a label selector."""
        self.interval = _INTERVAL
        self._workers = workers
        self._agents = agents
        self._port = port
        self._back_off = BackOff(_INTERVAL, LONGEST_PAUSE)
        self._urls: list[str] = []

    def urls(self) -> list[str]:
        return self._urls

    def collect(self) -> Iterator[Problem]:
        self.interval, loss = _INTERVAL, "Until then, the group's other nodes may be out of sight."
        (group_api, group), (agents_api, selector) = self._workers, self._agents
        if selector is None:
            yield Problem(text=f"This pod leads a LeaderWorkerSet group. Give --agent-selector. {loss}")
            return
        try:
            workers = [pod for pod in map(read_pod, group_api.list_pods(group)) if pod.node]
            agents = {
                pod.node: pod.address
                for node in {each.node for each in workers}
                for pod in map(read_pod, agents_api.list_pods(selector, node))
                if pod.address and not pod.is_being_deleted
            }
        except KubeError as error:
            self.interval = error.pause(self._back_off)
            yield Problem(text=f"{error} {loss}")
            return
        self._back_off.reset()
        self._urls = [
            f"http://{host_and_port(agents[pod.node], self._port)}/pods/{pod.namespace}/{pod.name}"
            for pod in workers
            if pod.node in agents
        ]
        if lacking := sorted({pod.node for pod in workers if pod.node and pod.node not in agents}):
            yield Problem(text=f"No agent runs on the node {lacking[0]}. Check the DaemonSet's tolerations. {loss}")
