"""What each dumped process is, by its title and its stacks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_collectors.observations import Frame, Role, Stack
from vllm_collectors.vllm.title_parts import role_in
from vllm_watchdog.diagnosis.stack_reading import StackReading, read_stack
from vllm_watchdog.dumps.samples import DumpedProcess


@dataclass(frozen=True, slots=True, kw_only=True)
class IdentifiedProcess:
    process: DumpedProcess
    label: str | None  # its file, where the pid alone is ambiguous; shown as its node, which a dump does not name
    stack: Stack  # the last, with pid 0 if the dump gives none
    readings: tuple[StackReading, ...]
    role: Role
    runs_model: bool

    @property
    def reading(self) -> StackReading:
        return self.readings[-1]

    @property
    def frames(self) -> list[Frame]:
        return [frame for thread in self.stack.threads for frame in thread.frames]

    @property
    def runs_vllm(self) -> bool:
        return self.role is not Role.OTHER or any("vllm/" in frame.file for frame in self.frames)

    @property
    def is_v0_worker(self) -> bool:
        return any(reading.is_v0_worker for reading in self.readings)


def identify(processes: Sequence[DumpedProcess]) -> list[IdentifiedProcess]:
    members = [_identified(process, label) for process, label in zip(processes, _labels(processes), strict=True)]
    workers = [each for each in members if each.role is Role.WORKER]
    # A server's engines share one executor, so what one of them shows holds for all. In V0 the engine is rank 0.
    engines_run_model = (
        any(each.is_v0_worker for each in workers) if workers else any(each.runs_model for each in members)
    )
    return [
        replace(each, runs_model=True) if each.role is Role.ENGINE and engines_run_model else each for each in members
    ]


def _labels(processes: Sequence[DumpedProcess]) -> list[str | None]:
    uses = Counter(process.pid for process in processes)
    uses_in_file = Counter((process.pid, process.source) for process in processes)
    return [
        None if uses[each.pid] == 1 else each.source + f" #{place}" * (uses_in_file[each.pid, each.source] > 1)
        for place, each in enumerate(processes, 1)
    ]


def _identified(process: DumpedProcess, label: str | None) -> IdentifiedProcess:
    stacks = [Stack(at=0.0, pid=process.pid or 0, threads=threads) for threads in process.samples]
    readings = tuple(map(read_stack, stacks))
    runs_model = any(reading.runs_model for reading in readings)
    by_stack = next((reading.role for reading in reversed(readings) if reading.role), None)
    by_elimination = Role.WORKER if runs_model else Role.API if process.serves_http else Role.OTHER
    role = role_in(process.title) or by_stack or by_elimination
    return IdentifiedProcess(
        process=process,
        label=label,
        stack=stacks[-1],
        readings=readings,
        role=role,
        runs_model=role is Role.WORKER or (role is Role.ENGINE and runs_model),
    )
