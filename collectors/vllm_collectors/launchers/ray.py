"""How Ray's processes are recognised. Its actors descend from the raylet, not from the server."""

import re

RAYLET = "raylet"
TITLE_PREFIX = "ray::"
CLIENT_THREADS = ("worker.io", "client.poll")  # in a process that is connected to Ray
WORKER_LOG = "/logs/worker-"
# While an actor runs a method, its title ends in that method's name.
_WORKER = re.compile(r"ray::RayWorker\w*(\.\w+)?")
_ENGINE = re.compile(r"ray::\w*EngineCoreActor(\.\w+)?")
_REPLICA = re.compile(r"ray::ServeReplica:([^\s.]+)")


def is_ray_worker(title: str) -> bool:
    return _WORKER.fullmatch(title) is not None


def is_ray_engine(title: str) -> bool:
    """One of `--data-parallel-backend ray`. Its title does not say which."""
    return _ENGINE.fullmatch(title) is not None


def serve_deployment(title: str) -> str | None:
    """APPLICATION:DEPLOYMENT, for a replica of Ray Serve."""
    replica = _REPLICA.match(title)
    return replica[1] if replica else None
