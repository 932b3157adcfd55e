"""Where container runtimes keep a container's output on the node."""

import os
from pathlib import Path

from vllm_collectors.kubernetes.pods import Pod, PodContainer
from vllm_collectors.logs.files import ContainerLog

_DOCKERS = "/var/lib/docker/containers/{id}/{id}-json.log"


def kubelets_log(folder: Path, pod: Pod, container: PodContainer) -> ContainerLog:
    path = folder / f"{pod.namespace}_{pod.name}_{pod.node_uid}" / container.name / f"{container.restarts}.log"
    return ContainerLog(str(path), f"container {container.name}")


def dockers_log(container_id: str) -> ContainerLog | None:
    """Docker's file of the container's output. Only its default logging driver keeps one."""
    path = _DOCKERS.format(id=container_id)
    return ContainerLog(path, f"container {container_id[:12]}") if os.path.exists(path) else None
