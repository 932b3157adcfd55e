"""What the node agent gives one server's watcher, in place of sources of its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from vllm_collectors.devices.kernel_log import MessageSource
from vllm_collectors.devices.nvml import ReportSource
from vllm_collectors.kubernetes.api import KubeApi
from vllm_collectors.kubernetes.group_peers import GroupPeers
from vllm_collectors.kubernetes.pod_status import PodSource
from vllm_collectors.logs.files import ContainerLog
from vllm_collectors.processes.servers import Choice


@dataclass(frozen=True, slots=True)
class PodAccess:
    api: KubeApi
    source: PodSource


@dataclass(frozen=True, slots=True, kw_only=True)
class Hosting:
    server: str  # its id on the node
    choose: Callable[[], Choice]
    nvml: ReportSource
    kernel_messages: MessageSource
    container_log: Callable[[], ContainerLog | None]
    shared_logs: Callable[[], Collection[str]]
    pod: PodAccess | None = None
    group: GroupPeers | None = None
