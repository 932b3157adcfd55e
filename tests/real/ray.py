"""A Ray cluster of one node. Ray probes outside addresses, so it starts only under `in_private`."""

import os
import secrets

from tests.real.vllm import FAULT_CODE, extras, program, vllm_environ
from tests.support.programs import Program


class Ray(Program):
    def __init__(self, folder):
        assert os.environ.get("IS_PRIVATE")
        own = vllm_environ(folder / "vllm")
        paths = [own["PYTHONPATH"], FAULT_CODE / "ray_on_cpu", extras(), extras() / "serve"]
        self.environ = {
            **own,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": "127.0.0.1:6379",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_LOG_TO_DRIVER": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        head = "start --head --block --node-ip-address 127.0.0.1 --num-cpus 4 --num-gpus 2 --include-dashboard false"
        start = [program("python"), "-m", "ray.scripts.scripts", *head.split(), "--object-store-memory", 200_000_000]
        super().__init__(start, folder / "ray.log", self.environ)
        self.printed("Ray runtime started")
