"""Works out which GPUs the server uses, so that a neighbour's fault is never counted as its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_collectors.observations import ProcessTable, Role
from vllm_collectors.system import procfs


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    index: int
    name: str | None = None
    bus: str | None = None
    minor: int | None = None
    utilisation: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    ecc_errors: int | None = None
    pids: Sequence[int] | None = None


@dataclass(frozen=True, slots=True)
class Use:
    gpu: Gpu
    pid: int | None  # the server's only process on it
    is_shared: bool


def uses(gpus: Sequence[Gpu], table: ProcessTable) -> list[Use]:
    ranks = [process for process in table.processes if process.role in (Role.ENGINE, Role.WORKER)]
    # NVML gives the host's pids, which mean nothing in a container.
    if procfs.sees_host_pids():
        ours = {process.pid for process in table.processes}
        found = [(gpu, ours.intersection(gpu.pids or ())) for gpu in gpus]
        return [
            Use(gpu, min(pids) if len(pids) == 1 else None, pids != set(gpu.pids or ())) for gpu, pids in found if pids
        ]
    opened = _opened_minors(process.pid for process in ranks)
    # CUDA opens every GPU that it can see. More of them than ranks means that some are not in use.
    if len(opened) > max(1, sum(process.role is Role.WORKER for process in ranks)):
        return []
    return [Use(gpu, None, len(gpu.pids or ()) > 1) for gpu in gpus if gpu.minor in opened]


def _opened_minors(pids: Iterable[int]) -> set[int]:
    suffixes = (path.removeprefix("/dev/nvidia") for pid in pids for path in procfs.open_files(pid).values())
    return {int(suffix) for suffix in suffixes if suffix.isdecimal()}
