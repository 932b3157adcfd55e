"""What /proc shows of a process's hold on NVIDIA GPUs. Unlike NVML's pids, it means the same in every container."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_collectors.devices.gpu import Gpu
from vllm_collectors.observations import Runtime
from vllm_collectors.processes.runtimes import read_maps, runtime_in
from vllm_collectors.system import procfs

_MAPPED_NODE = re.compile(rb" /dev/nvidia(\d+)\n")
_OPEN_NODE = re.compile(r"/dev/nvidia(\d+)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    may_have_driver: bool = False
    opened: frozenset[int] = frozenset()  # minor numbers: CUDA and NVML open every GPU that they can see
    mapped: frozenset[int] = frozenset()  # these take a context
    visible: tuple[str, ...] = ()  # CUDA_VISIBLE_DEVICES

    def holds(self, gpu: Gpu) -> bool:
        return gpu.minor in self.opened | self.mapped

    def may_use(self, gpu: Gpu) -> bool:
        can_tell = bool(self.opened | self.mapped) and gpu.minor is not None  # WSL has no such files
        return self.may_have_driver and (self.holds(gpu) or not can_tell)

    def candidates(self, gpus: Sequence[Gpu]) -> set[int]:
        """The indexes of the GPUs that it may compute on. Empty unless NVML shows all of them."""
        minors = self.mapped or self.opened
        held = [gpu for gpu in gpus if gpu.minor in minors]
        # A number there counts in the server's container and in CUDA's order, which need not be NVML's here.
        if self.visible and all(name.startswith("GPU-") for name in self.visible):
            named = [gpu for gpu in (held if minors else gpus) if (gpu.uuid or "").startswith(self.visible)]
            if len(named) == len(self.visible):
                return {gpu.index for gpu in named}
        return {gpu.index for gpu in held} if len(held) == len(minors) else set()


def read_footprint(pid: int) -> Footprint:
    nodes = (_OPEN_NODE.fullmatch(path) for path in procfs.open_files(pid).values())
    opened = frozenset(int(node[1]) for node in nodes if node)
    maps = None if procfs.has_thread_in_disk_sleep(pid) else read_maps(pid)
    if maps is None:
        return Footprint(may_have_driver=os.path.exists(f"/proc/{pid}"), opened=opened)
    visible = procfs.environ(pid).get("CUDA_VISIBLE_DEVICES", "")
    return Footprint(
        may_have_driver=runtime_in(maps) is Runtime.CUDA,
        opened=opened,
        mapped=frozenset(int(minor) for minor in _MAPPED_NODE.findall(maps)),
        visible=tuple(name.strip() for name in visible.split(",") if name.strip()),
    )
