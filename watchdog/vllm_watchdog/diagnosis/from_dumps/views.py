"""What each dumped process is: its role, its rank and its engine, and how the witnesses see it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_collectors.observations import Frame, Role, Stack
from vllm_collectors.ranks import Claim, Position, Scope, by_start_order, resolve
from vllm_collectors.topology import Axis, Source, Topology
from vllm_collectors.vllm.title_parts import claims_in, role_in
from vllm_watchdog.diagnosis.from_log.ranks import RankMap
from vllm_watchdog.diagnosis.inputs import ProcessView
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


def views_of(members: Sequence[IdentifiedProcess], topology: Topology, logged: RankMap) -> list[ProcessView]:
    """A view of each process, in the same order."""
    is_on_accelerator = not any(each.runs_model and reading.shows_cpu for each in members for reading in each.readings)
    views = []
    for member in members:
        (rank, engine), last = _position(member, members, topology, logged), member.reading
        views.append(
            ProcessView(
                pid=member.stack.pid,
                host=member.label,
                role=member.role,
                rank=rank,
                engine=engine,
                runs_model=member.runs_model,
                activity=last.activity,
                is_steady=len({each.activity for each in member.readings}) == 1,
                in_weight_load=last.in_weight_load,
                frame=last.frame,
                is_on_accelerator=is_on_accelerator,
                host_work=last.host_work if all(each.host_work for each in member.readings) else None,
                may_wait_for_peers=any(each.may_wait_for_peers for each in member.readings),
                is_asleep=any(each.is_asleep for each in member.readings),
            )
        )
    return views


def without_shared_ranks(views: Sequence[ProcessView]) -> list[ProcessView]:
    """Takes a rank from two processes that share it: they belong to two servers, or to two lives of one."""
    uses = Counter(view.rank for view in views)
    return [view if uses[view.rank] == 1 else replace(view, rank=None) for view in views]


def _position(
    member: IdentifiedProcess, members: Sequence[IdentifiedProcess], topology: Topology, logged: RankMap
) -> Position:
    if member.role not in (Role.ENGINE, Role.WORKER):
        return Position()
    process, workers = member.process, [each for each in members if each.role is Role.WORKER]
    claims = [*claims_in(process.title)]
    parents = [each for each in members if each.role is Role.ENGINE and process.parent == each.stack.pid]
    if len(parents) == 1:
        claims += claims_in(parents[0].process.title)
    in_log = logged.claims_of_pid(process.pid) if member.runs_model and member.label is None else ()
    is_driver = member.role is Role.ENGINE and any(each.is_v0_worker for each in workers)
    if member.runs_model and (topology.ranks_per_engine == 1 or is_driver):
        claims.append(Claim(Scope.ENGINE, 0, Source.ASSUMED))
    have_only_pids = all(each.stack.pid and not (each.process.title or each.label) for each in workers)
    if member.role is Role.WORKER and have_only_pids:
        place = sum(each.stack.pid < member.stack.pid for each in workers)  # a dump has no start times
        claims += by_start_order(place, len(workers), topology, are_v0=all(each.is_v0_worker for each in workers))
    # A paste may hold only some engines, so it takes a stated size or the log to show that there is one.
    has_one_engine = topology.size(Axis.DATA) == 1 or (bool(in_log) and not logged.has_several_engines)
    return resolve([*claims, *in_log], topology, may_lack_engines=not has_one_engine)
