"""The stand-in on one GPU, real or simulated, with a watchdog beside it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.gpu import read_nvml, server
from tests.support.programs import Program, clean_environ
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Gpu:
    uuid: str
    is_real: bool
    server_environ: dict = field(default_factory=dict)
    nvml_environ: dict = field(default_factory=dict)

    @property
    def stall_after(self):
        """A real GPU's readings lag by up to a second."""
        return 6 if self.is_real else 2

    def read(self):
        argv, environ = [sys.executable, "-P", read_nvml.__file__, self.uuid], clean_environ(**self.nvml_environ)
        return json.loads(subprocess.run(argv, env=environ, stdout=subprocess.PIPE, check=True, timeout=30).stdout)


class Server(Program):
    def __init__(self, folder, ranks, env):
        folder.mkdir()
        (folder / "vllm").symlink_to(server.__file__)  # so that its command line reads like the real one's
        self.faults, self.ranks = folder, ranks
        arguments = ["serve", "some/model", "--faults", folder, "--tensor-parallel-size", ranks]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        super().__init__(
            [sys.executable, folder / "vllm", *arguments], folder / "server.log", {"PYTHONPATH": path, **env}
        )

    def start_serving(self):
        def is_ready():
            assert self.process.poll() is None, self.output()[-5000:]
            return self.output().count(server.READY) == self.ranks

        wait_for(is_ready, lambda: f"the kernels to load:\n{self.output()[-3000:]}", 90)
        url = self.printed(r"listening on (\S+)\n")[1]
        httpx.post(f"{url}/generate?tokens=20000", trust_env=False).raise_for_status()
        self.workers = [self.titled(f"VLLM::Worker_TP{rank}") for rank in range(self.ranks)]

    @contextlib.contextmanager
    def ordered(self, orders):
        """Gives each rank its order, and yields the time."""
        since = time.time()
        (draft := self.faults / "draft").mkdir()
        for rank, order in orders.items():
            (draft / str(rank)).write_text(order)
        draft.rename(self.faults / "next")
        wait_for((self.faults / "orders").exists, "the next step")
        try:
            yield since
        finally:
            shutil.rmtree(self.faults / "orders")
