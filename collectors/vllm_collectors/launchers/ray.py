"""How Ray's processes are recognised. Its workers descend from the raylet, not from the server."""

import re

RAYLET = "raylet"
TITLE_PREFIX = "ray::"
CLIENT_THREADS = ("worker.io", "client.poll")  # in a process that is connected to Ray
WORKER_LOG = "/logs/worker-"
_WORKER = re.compile(r"ray::RayWorker\w*(\.\w+)?")


def is_ray_worker(title: str) -> bool:
    return _WORKER.fullmatch(title) is not None
