"""A GPU as NVML describes it, and a server's use of one."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_collectors.observations import DeviceReading


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    index: int
    uuid: str | None = None
    name: str | None = None
    bus: str | None = None
    minor: int | None = None  # the N of /dev/nvidiaN
    is_partitioned: bool = False  # by MIG
    utilisation: int | None = None
    memory_traffic: int | None = None
    milliwatts: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    ecc_errors: int | None = None
    contexts: Mapping[int, int | None] | None = None  # the bytes that each process holds on it, by NVML's pid


@dataclass(frozen=True, slots=True)
class Use:
    gpu: Gpu
    pid: int | None  # the only rank on it, where that is certain
    is_shared: bool  # with another program
    ranks: tuple[int, ...] = ()  # the pids of all that are on it, where that is certain

    def readings(self, latest: Gpu) -> list[DeviceReading]:
        """A reading for each rank on the GPU."""
        return [
            DeviceReading(
                index=latest.index,
                uuid=latest.uuid,
                pid=pid,
                is_shared=self.is_shared or len(self.ranks) > 1,
                utilisation=None if latest.is_partitioned else latest.utilisation,
                memory_traffic=None if latest.is_partitioned else latest.memory_traffic,
                power_watts=None if latest.milliwatts is None else latest.milliwatts / 1000,
            )
            for pid in self.ranks or (None,)
        ]
