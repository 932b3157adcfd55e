"""Pods as the API gives them."""

from vllm_collectors.kubernetes.pods import read_pod

CONTAINER_ID = "ab" * 32
UID = "0f8e1c52-7a3b-4c1d-9e2f-5a6b7c8d9e0f"


def manifest(name="chat-0", *, spec=None, status=None, **metadata):
    running = [{"name": "main", "containerID": f"containerd://{CONTAINER_ID}", "restartCount": 2}]
    return {
        "metadata": {"name": name, "namespace": "team", "uid": UID, **metadata},
        "spec": {"containers": [{"name": "proxy"}, {"name": "main"}], "nodeName": "gpu-1", **(spec or {})},
        "status": {"containerStatuses": running, **(status or {})},
    }


def pod(*arguments, **fields):
    return read_pod(manifest(*arguments, **fields))
