"""The sources that a node has once, whatever the number of servers."""

import queue

from vllm_collectors.devices.kernel_messages import KernelMessages
from vllm_collectors.devices.sharing import SharedKernelLog, SharedNvml
from vllm_collectors.kubernetes.api import KubeApi
from vllm_collectors.kubernetes.node_pods import NodePods
from vllm_collectors.processes.census import CensusCollector
from vllm_collectors.processes.index import ProcessIndex
from vllm_collectors.runner import Collector, Health, Runner
from vllm_watchdog.config.settings import NodeSettings


class SharedSources:
    def __init__(self, settings: NodeSettings) -> None:
        self.settings = settings
        self.inbox: queue.Queue[object] = queue.Queue(1)  # only a census arrives
        self.census = CensusCollector(ProcessIndex())
        self.nvml = SharedNvml()
        self.kernel_log = SharedKernelLog(KernelMessages())
        node = settings.kubernetes_node
        self.pods = NodePods(self.api(namespace=""), node, settings.selector) if node else None
        collectors: list[Collector | None] = [self.census, self.nvml, self.kernel_log, self.pods]
        self._runners = [Runner(collector, self.inbox) for collector in collectors if collector]

    def api(self, namespace: str | None, pod: str = "") -> KubeApi:
        return KubeApi(pod, self.settings.service_account_dir, namespace=namespace)

    def start(self) -> None:
        for runner in self._runners:
            runner.start()

    def health(self) -> tuple[Health, ...]:
        return tuple(runner.health() for runner in self._runners)
